//! Pieces a cache hit together: the longest prefix that every cache group can serve.
//!
//! To go on after `n` tokens, a full group needs all their pages, a window group those of its last
//! window, and a recurrent group a state at exactly `n`. Within a scope the same tokens give the
//! same bits, so each page may come from another source.

use std::collections::BTreeMap;

use rushlight_kernels::PAGE_TOKENS;
use rushlight_plan::{KvPool, Page};

use super::retention::{ContextShift, first_page_needed};
use super::table::Table;

/// All that has been found for the tokens of one sequence.
pub(super) struct Coverage<'a> {
    pool: &'a KvPool,
    shift: Option<ContextShift>,
    /// `[group][page index]`: the best page, and how many of the sequence's tokens it has.
    pages: Vec<Vec<Option<(&'a Page, usize)>>>,
    /// Recurrent states, by position.
    states: BTreeMap<usize, &'a Page>,
    /// The furthest position that any page reaches.
    furthest: usize,
}

impl<'a> Coverage<'a> {
    pub fn new(pool: &'a KvPool, shift: Option<ContextShift>) -> Self {
        let pages = vec![Vec::new(); pool.layout().groups.len()];
        Self { pool, shift, pages, states: BTreeMap::new(), furthest: 0 }
    }

    /// Where the sequence parts from all that has been seen. This is beyond the hit if a state or
    /// a window's pages are missing there.
    pub fn divergence(&self) -> usize {
        self.furthest
    }

    /// The tokens that the best page so far has.
    pub fn covered(&self, group: usize, index: usize) -> usize {
        self.pages[group].get(index).copied().flatten().map_or(0, |(_, tokens)| tokens)
    }

    /// Adds a page that has the first `tokens` of those at its index.
    pub fn add_page(&mut self, group: usize, index: usize, page: &'a Page, tokens: usize) {
        let list = &mut self.pages[group];
        list.resize(list.len().max(index + 1), None);
        // A device may have a snapshot's page already, for another request.
        let merit = |(page, tokens): (&Page, usize)| (tokens, self.pool.is_readable(page));
        if list[index].is_none_or(|known| merit((page, tokens)) > merit(known)) {
            list[index] = Some((page, tokens));
            self.furthest = self.furthest.max(index * PAGE_TOKENS + tokens);
        }
    }

    pub fn add_state(&mut self, position: usize, state: &'a Page) {
        self.states.entry(position).or_insert(state);
    }

    /// Adds what a table has of the first `common` tokens, which it shares with the sequence.
    pub fn add_table(&mut self, table: &'a Table, common: usize) {
        let common = common.min(table.unshifted());
        for (group, kind) in self.pool.layout().groups.iter().enumerate() {
            if kind.is_recurrent() {
                for (position, state) in table.states(group).filter(|it| it.0 <= common) {
                    self.add_state(position, state);
                }
                continue;
            }
            for index in 0..common.div_ceil(PAGE_TOKENS) {
                if let Some(page) = table.page(group, index) {
                    self.add_page(
                        group,
                        index,
                        page,
                        PAGE_TOKENS.min(common - index * PAGE_TOKENS),
                    );
                }
            }
        }
    }

    /// The table of the longest hit.
    pub fn into_table(self) -> Table {
        let layout = self.pool.layout();
        let mut hit = self.furthest.max(self.states.last_key_value().map_or(0, |(&at, _)| at));
        // Going back for one group may lose another's window or state, so repeat until all agree.
        while let Some(shorter) = (0..layout.groups.len()).find_map(|it| self.shorten(it, hit)) {
            hit = shorter;
        }
        let list = |(group, found): (_, &Vec<Option<(&Page, usize)>>)| {
            if Some(group) == layout.recurrent_group() {
                return vec![self.states.get(&hit).copied().cloned()];
            }
            let first = first_page_needed(&layout.groups[group], hit, self.shift);
            let page =
                |index: usize| (index >= first).then(|| Some(found[index]?.0.clone())).flatten();
            (0..hit.div_ceil(PAGE_TOKENS)).map(page).collect()
        };
        let pages = self.pages.iter().enumerate().map(list).collect();
        Table { pages, computed: hit, ..Table::default() }
    }

    /// `None` if a group can serve a hit of this length, and else the next length worth trying.
    fn shorten(&self, group: usize, hit: usize) -> Option<usize> {
        let kind = &self.pool.layout().groups[group];
        if kind.is_recurrent() {
            let latest = self.states.range(..=hit).next_back().map_or(0, |(&at, _)| at);
            return (latest < hit).then_some(latest);
        }
        let needed = first_page_needed(kind, hit, self.shift)..hit.div_ceil(PAGE_TOKENS);
        needed.rev().find_map(|index| {
            let end = index * PAGE_TOKENS + self.covered(group, index);
            (end < hit.min((index + 1) * PAGE_TOKENS)).then_some(end)
        })
    }
}
