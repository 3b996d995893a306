//! Strongly connected components, by Tarjan's algorithm with its recursion on the heap.

/// The components that can be reached from some roots. Each comes after all that it leads to.
pub(crate) struct Components {
    members: Vec<u32>,
    ends: Vec<usize>,
}

impl Components {
    /// Nodes are numbered below `size`, and `successors` appends those of one node to a list.
    pub fn find(
        size: usize,
        roots: impl IntoIterator<Item = u32>,
        mut successors: impl FnMut(u32, &mut Vec<u32>),
    ) -> Self {
        const UNSEEN: u32 = 0;
        const DONE: u32 = u32::MAX;
        let mut found = Self { members: Vec::new(), ends: Vec::new() };
        // For a node in `open`, one more than the lowest place there that it is known to reach.
        let mut low = vec![UNSEEN; size];
        let mut open = Vec::new();
        // Each node on the path, with its place in `open` and where its successors start in `todo`.
        let mut path: Vec<(u32, usize, usize)> = Vec::new();
        let mut todo: Vec<u32> = roots.into_iter().collect();

        loop {
            let reached = match path.last() {
                Some(&(node, place, start)) if todo.len() == start => {
                    path.pop();
                    if low[node as usize] as usize == place + 1 {
                        open[place..].iter().for_each(|&member: &u32| low[member as usize] = DONE);
                        found.members.extend(open.drain(place..));
                        found.ends.push(found.members.len());
                    }
                    node
                }
                _ => match todo.pop() {
                    None => return found,
                    Some(node) if low[node as usize] == UNSEEN => {
                        path.push((node, open.len(), todo.len()));
                        open.push(node);
                        low[node as usize] = open.len() as u32;
                        successors(node, &mut todo);
                        continue;
                    }
                    Some(node) => node,
                },
            };
            if let Some(&(parent, ..)) = path.last() {
                low[parent as usize] = low[parent as usize].min(low[reached as usize]);
            }
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &[u32]> {
        let starts = [0].into_iter().chain(self.ends.iter().copied());
        starts.zip(&self.ends).map(|(start, &end)| &self.members[start..end])
    }
}
