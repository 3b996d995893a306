//! Finds the longest computed prefix of a sequence: in its snapshot, in running sequences and in
//! the prefix cache.

use rushlight_kernels::PAGE_TOKENS;
use rushlight_plan::{CacheLayout, KvPool};

use super::coverage::Coverage;
use super::prefix::{Key, PrefixCache, Scope};
use super::table::{Table, common_prefix};
use crate::sequence::Sequence;

/// What a sequence can start from.
pub(crate) struct Hit {
    pub scope: Scope,
    pub table: Table,
    /// The longest prefix that has been seen before, whether or not it can be served.
    pub divergence: usize,
}

/// A running sequence that is about to compute a prefix that another one needs too.
pub(crate) struct Leader {
    /// Among the running sequences.
    pub index: usize,
    pub common_tokens: usize,
}

/// The key of a group's page or state that ends after `end` of a sequence's tokens.
pub(super) fn key(sequence: &Sequence, scope: &Scope, group: usize, end: usize) -> Key {
    let page = (end - 1) / PAGE_TOKENS;
    let tokens = sequence.tokens[page * PAGE_TOKENS..end].into();
    Key { prefix: sequence.hashes.before(page), group, scope: scope.clone(), tokens }
}

pub(super) fn longest_hit<'a>(
    sequence: &Sequence,
    others: impl Iterator<Item = &'a Sequence> + Clone,
    prefixes: &PrefixCache,
    pool: &KvPool,
) -> Hit {
    let (layout, options) = (pool.layout(), &sequence.options);
    let (mut candidates, mut divergence) = (Vec::new(), 0);
    for scope in scopes(sequence, layout) {
        let mut coverage = Coverage::new(pool, options.shift);
        let mut add_shifted = |table: &Table, common: usize| {
            let rewound = table.rewound(layout, common.min(table.computed), options.shift);
            candidates.extend(rewound.map(|table| (scope.clone(), table)));
        };
        if let Some(snapshot) = options.snapshot.as_ref().filter(|_| scope.snapshot.is_some()) {
            let common = common_prefix(snapshot.tokens(), sequence.reusable());
            coverage.add_table(snapshot.table(), common);
            if scope.shifted {
                add_shifted(snapshot.table(), common);
            }
        }
        for other in others.clone() {
            let common = overlap(sequence, &scope, other);
            coverage.add_table(&other.table, common);
            if (options.continues_snapshot || options.stream.is_some())
                && options.shift == other.options.shift
            {
                add_shifted(&other.table, common);
            }
        }
        if !scope.shifted {
            add_cached(&mut coverage, sequence, &scope, prefixes, layout);
            divergence = divergence.max(coverage.divergence());
            candidates.push((scope, coverage.into_table()));
        }
    }
    if let Some((scope, table)) = options.stream.as_ref().and_then(|it| it.shifted_cache()) {
        let computed = table.computed.min(sequence.tokens.len());
        candidates.extend(table.rewound(layout, computed, options.shift).map(|it| (scope, it)));
    }
    // Of equally long hits the first is taken, whose scope is shared most widely.
    let longest = candidates.into_iter().rev().max_by_key(|(_, table)| table.computed);
    let (scope, table) = longest.expect("there is always a scope");
    Hit { scope, table, divergence }
}

fn add_cached<'a>(
    coverage: &mut Coverage<'a>,
    sequence: &Sequence,
    scope: &Scope,
    prefixes: &'a PrefixCache,
    layout: &CacheLayout,
) {
    let reusable = sequence.reusable().len();
    for (index, start) in (0..reusable).step_by(PAGE_TOKENS).enumerate() {
        let mut key = key(sequence, scope, 0, reusable.min(start + PAGE_TOKENS));
        let mut has_gap = false;
        for (group, kind) in layout.groups.iter().enumerate() {
            key.group = group;
            if kind.is_recurrent() {
                for (state, tokens) in prefixes.find_states(&key) {
                    coverage.add_state(start + tokens, state);
                }
            } else if let Some((page, tokens)) = prefixes.find_page(&key) {
                coverage.add_page(group, index, page, tokens);
            }
            has_gap |= kind.is_full() && coverage.covered(group, index) < PAGE_TOKENS;
        }
        if has_gap {
            break;
        }
    }
}

/// The scopes that a sequence may join: that of its salt, and that of its snapshot if it helps.
/// A sequence that resumes a shifted snapshot may join that one's alone.
fn scopes(sequence: &Sequence, layout: &CacheLayout) -> Vec<Scope> {
    let options = &sequence.options;
    let open = Scope { salt: options.salt.clone(), snapshot: None, shifted: false };
    let Some(snapshot) = &options.snapshot else { return vec![open] };
    let table = snapshot.table();
    let common = common_prefix(snapshot.tokens(), sequence.reusable()).min(table.computed);
    let own = Scope { snapshot: Some(snapshot.id()), ..open.clone() };
    if options.continues_snapshot && table.rewound(layout, common, options.shift).is_some() {
        vec![Scope { shifted: true, ..own }]
    } else if common > 0 {
        vec![open, own]
    } else {
        vec![open]
    }
}

/// How many of the sequence's tokens `other` has too, whether it has computed them yet or not.
fn overlap(sequence: &Sequence, scope: &Scope, other: &Sequence) -> usize {
    let eligible = other.shares_pages() && other.scope.as_ref() == Some(scope);
    if eligible { common_prefix(sequence.reusable(), &other.tokens) } else { 0 }
}

/// The running sequence that is worth waiting for: one that will save `sequence` a page or more.
pub(crate) fn find_leader<'a>(
    sequence: &Sequence,
    running: impl Iterator<Item = &'a Sequence>,
    layout: &CacheLayout,
) -> Option<Leader> {
    let scopes = scopes(sequence, layout);
    let as_leader = |(index, other): (usize, &Sequence)| {
        let common = scopes.iter().map(|scope| overlap(sequence, scope, other)).max()?;
        let helps =
            common > other.table.computed && common >= sequence.table.computed + PAGE_TOKENS;
        helps.then_some(Leader { index, common_tokens: common })
    };
    running.enumerate().filter_map(as_leader).max_by_key(|leader| leader.common_tokens)
}
