//! Hopcroft's minimization, for partial automata whose edges are ranges of characters.

use std::ops::Range;

use super::state::State;

/// An edge seen from its target: the source, and the start and end of its characters.
type Arrival = (u32, u32, u32);

/// The smallest automaton with the same language, numbered breadth first from state 0.
pub(super) fn minimize(states: &[State]) -> Vec<State> {
    let mut arrivals: Vec<Vec<Arrival>> = vec![Vec::new(); states.len()];
    for (source, state) in (0..).zip(states) {
        for (chars, target) in &state.edges {
            arrivals[*target as usize].push((source, chars.start, chars.end));
        }
    }
    let accepting: Vec<u32> = (0..).zip(states).filter(|s| s.1.accepting).map(|s| s.0).collect();
    let mut partition = Partition::of_live_states(&accepting, &arrivals);
    if partition.block[0] == DEAD {
        return Vec::new();
    }
    partition.split(&accepting);

    // A split gives the smaller half a new number, so taking each number once is enough.
    let (mut splitter, mut into, mut alike) = (0, Vec::<Arrival>::new(), Vec::new());
    while let Some(members) = partition.blocks.get(splitter).cloned() {
        into.clear();
        into.extend(partition.order[members].iter().flat_map(|&state| &arrivals[state as usize]));
        into.sort_unstable();
        into.dedup_by(|next, last| {
            let touching = last.0 == next.0 && last.2 == next.1;
            last.2 = if touching { next.2 } else { last.2 };
            touching
        });
        let mut sources: Vec<_> = into
            .chunk_by(|a, b| a.0 == b.0)
            .map(|edges| (partition.block[edges[0].0 as usize], edges))
            .collect();
        sources.sort_unstable_by(|a, b| a.0.cmp(&b.0).then_with(|| chars(a.1).cmp(chars(b.1))));
        for group in sources.chunk_by(|a, b| a.0 == b.0 && chars(a.1).eq(chars(b.1))) {
            alike.clear();
            alike.extend(group.iter().map(|(_, edges)| edges[0].0));
            partition.split(&alike);
        }
        splitter += 1;
    }
    partition.quotient(states)
}

fn chars(edges: &[Arrival]) -> impl Iterator<Item = (u32, u32)> {
    edges.iter().map(|&(_, start, end)| (start, end))
}

/// The block of a state from which nothing is accepted.
const DEAD: u32 = u32::MAX;

struct Partition {
    /// The live states, with each block's side by side.
    order: Vec<u32>,
    /// Each block's part of `order`.
    blocks: Vec<Range<usize>>,
    /// Each state's index in `order`.
    position: Vec<usize>,
    block: Vec<u32>,
}

impl Partition {
    /// One block, of the states that lead to an accepting one.
    fn of_live_states(accepting: &[u32], arrivals: &[Vec<Arrival>]) -> Self {
        let (mut position, mut block) = (vec![0; arrivals.len()], vec![DEAD; arrivals.len()]);
        let (mut order, mut pending) = (Vec::new(), accepting.to_vec());
        while let Some(state) = pending.pop() {
            if std::mem::replace(&mut block[state as usize], 0) == DEAD {
                position[state as usize] = order.len();
                order.push(state);
                pending.extend(arrivals[state as usize].iter().map(|arrival| arrival.0));
            }
        }
        Self { blocks: std::iter::once(0..order.len()).collect(), order, position, block }
    }

    /// Splits `states`, which share a block, from the rest of that block.
    fn split(&mut self, states: &[u32]) {
        let old = self.block[states[0] as usize] as usize;
        let Range { start, end } = self.blocks[old];
        let middle = start + states.len();
        if middle == end {
            return;
        }
        for (to, &state) in (start..).zip(states) {
            let from = std::mem::replace(&mut self.position[state as usize], to);
            self.order.swap(from, to);
            self.position[self.order[from] as usize] = from;
        }
        let (front, back) = (start..middle, middle..end);
        let (small, large) = if front.len() <= back.len() { (front, back) } else { (back, front) };
        for &state in &self.order[small.clone()] {
            self.block[state as usize] = self.blocks.len() as u32;
        }
        self.blocks[old] = large;
        self.blocks.push(small);
    }

    /// One state for each block that the start can reach.
    fn quotient(&self, states: &[State]) -> Vec<State> {
        let mut numbers = vec![None; self.blocks.len()];
        numbers[self.block[0] as usize] = Some(0);
        let (mut examples, mut merged) = (vec![&states[0]], Vec::new());
        while let Some(&example) = examples.get(merged.len()) {
            let mut state = State::new(example.accepting);
            for (chars, target) in &example.edges {
                let block = self.block[*target as usize];
                if block != DEAD {
                    let number = numbers[block as usize].get_or_insert_with(|| {
                        examples.push(&states[*target as usize]);
                        examples.len() as u32 - 1
                    });
                    state.push(chars.clone(), *number);
                }
            }
            merged.push(state);
        }
        merged
    }
}
