//! Removes left recursion, so that following what a term begins with always comes to an end.
//!
//! This is the left-corner transform. A rule in a cycle begins instead with each part that leaves
//! the cycle, and new rules then climb from there back up to it: `e ::= e "+" n | n` becomes
//! `e ::= n up` and `up ::= "+" n up | ""`.

use foldhash::HashMap;

use super::terms::{Node, Term, Terms};
use crate::components::Components;
use crate::{Error, Result};

/// The most left corners that the new rules may have in all.
const MAX_GROWTH: usize = 1_000_000;

pub(super) fn remove_recursion(terms: &mut Terms) -> Result<()> {
    let mut order = by_left_corners(terms);
    let mut growth = 0;
    for cycle in order.iter().filter(|component| component.len() > 1) {
        rewrite(terms, cycle, &mut growth)?;
    }
    if growth > 0 {
        order = by_left_corners(terms);
    }
    order.iter().flatten().for_each(|&term| terms.update_attributes(Term(term)));
    Ok(())
}

fn by_left_corners(terms: &Terms) -> Components {
    Components::find(terms.len(), 0..terms.len() as u32, |term, parts| {
        terms.left_corners(Term(term), |part, _| parts.push(part.0));
    })
}

fn rewrite(terms: &mut Terms, cycle: &[u32], growth: &mut usize) -> Result<()> {
    // Members of the cycle go by their index in it.
    let index: HashMap<_, _> = cycle.iter().zip(0..).map(|(&term, at)| (Term(term), at)).collect();
    let mut parents: Vec<Vec<(u32, Term)>> = vec![Vec::new(); cycle.len()];
    let mut exits = Vec::new();
    let mut size = 0;
    for (&term, member) in cycle.iter().zip(0..) {
        let mut left_corners = Vec::new();
        terms.left_corners(Term(term), |part, rest| left_corners.push((part, rest)));
        size += left_corners.len();
        for (part, rest) in left_corners {
            let rest = terms.rest(rest);
            match index.get(&part) {
                Some(&part) => parents[part as usize].push((member, rest)),
                None => exits.push((member, part, rest)),
            }
        }
    }
    // Members that can climb to each other without reading anything share one new rule.
    let groups = Components::find(cycle.len(), index.values().copied(), |member, free| {
        let climbs = parents[member as usize].iter();
        free.extend(climbs.filter(|(_, rest)| terms[*rest].nullable).map(|&(parent, _)| parent));
    });
    let is_rule = |&(&term, _): &(&u32, u32)| matches!(terms[Term(term)].node, Node::Rule(_));
    let rules: Vec<_> = cycle.iter().zip(0..).filter(is_rule).collect();
    *growth += rules.len() * size;
    if *growth > MAX_GROWTH {
        return Err(Error::new(format!(
            "{} rules are left-recursive through each other, which is beyond the size limit of \
             {MAX_GROWTH} for their number times their size",
            rules.len()
        )));
    }

    for (&rule, top) in rules {
        // A member that only stands for its parent shares that one's rule. Otherwise each option
        // of an alternation would lead to a state of its own, with all the same transitions.
        let only_parent = |group: &[u32]| match (group, &parents[group[0] as usize][..]) {
            (&[member], &[(parent, Term::EMPTY)]) if member != top => Some(parent),
            _ => None,
        };
        let mut up = vec![Term::NEVER; cycle.len()];
        for group in groups.iter() {
            if let Some(parent) = only_parent(group) {
                up[group[0] as usize] = up[parent as usize];
                continue;
            }
            let arrives = |&(parent, rest): &(u32, Term)| {
                terms[rest].nullable && terms[up[parent as usize]].nullable
            };
            let nullable = group.contains(&top)
                || group.iter().any(|&member| parents[member as usize].iter().any(arrives));
            let new = terms.rule(nullable);
            group.iter().for_each(|&member| up[member as usize] = new);
        }
        for group in groups.iter().filter(|group| only_parent(group).is_none()) {
            let (new, mut left_corners) = (up[group[0] as usize], Vec::new());
            for &(parent, rest) in group.iter().flat_map(|&member| &parents[member as usize]) {
                let above = up[parent as usize];
                left_corners.push((rest, above));
                if terms[rest].nullable && above != new {
                    left_corners.push((above, Term::EMPTY));
                }
            }
            terms.define(new, left_corners);
        }
        let left_corners = (exits.iter())
            .map(|&(member, part, rest)| (part, terms.seq(rest, up[member as usize])))
            .collect();
        terms.define(Term(rule), left_corners);
    }
    Ok(())
}
