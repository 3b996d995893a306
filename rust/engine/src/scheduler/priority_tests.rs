//! Requests of several priorities, stepped by hand.

use rushlight_plan::Token;

use super::harness::{Harness, has_ended, shifting};
use super::turns::{PATIENCE, TURN_TOKENS};
use crate::{RequestHandle, work};

fn submit(harness: &mut Harness, priority: i64, prompt: &[Token], count: usize) -> RequestHandle {
    harness.scheduling.priority = priority;
    harness.generate(prompt, count)
}

fn run(harness: &mut Harness, steps: usize) {
    (0..steps).for_each(|_| _ = harness.step());
}

/// Runs so many steps, in each of which short requests of priority 0 want all of two slots.
fn flood(harness: &mut Harness, steps: usize) {
    let mut urgent = Vec::new();
    for _ in 0..steps {
        urgent.retain(|handle| !has_ended(handle));
        urgent.resize_with(4, || submit(harness, 0, &[9], 10));
        harness.step();
    }
}

/// The tokens that a request has generated.
fn progress(handle: &RequestHandle) -> usize {
    while let Ok(std::task::Poll::Ready(Some(_))) = handle.poll_chunk(std::task::Waker::noop()) {}
    handle.received().unwrap().tokens.len()
}

#[test]
fn requests_run_by_priority_and_then_by_age() {
    let mut harness = Harness::new(100, 64, 1);
    let _handles = [(1, 1), (0, 2), (-3, 3), (1, 4), (0, 5)]
        .map(|(priority, len)| submit(&mut harness, priority, &vec![len as Token; len], 1));
    harness.settle();
    assert_eq!(harness.batches(), [[3], [2], [5], [1], [4]]);
}

#[test]
fn an_urgent_request_takes_a_slot_or_memory_at_once_and_no_answer_changes() {
    for (pages, slots) in [(100, 4), (8, 16)] {
        let mut harness = Harness::new(pages, 256, slots);
        let rows = [1, 2, 3, 4].map(|token| submit(&mut harness, 1, &[token; 33], 30));
        run(&mut harness, 3);
        let urgent = submit(&mut harness, 0, &[5], 3);
        run(&mut harness, 1);
        assert_eq!((progress(&urgent), harness.batches().last().unwrap().len()), (1, 4));
        for (token, row) in (1..).zip(&rows) {
            assert_eq!(harness.finish(row), Ok(harness.solo(&[token; 33], 30)));
        }
    }
}

#[test]
fn an_urgent_prompt_is_read_in_the_chunks_that_it_would_have_alone() {
    let mut harness = Harness::new(200, 256, 8);
    let _stream = submit(&mut harness, 1, &[1], 50);
    let _prompt = submit(&mut harness, 1, &[2; 2000], 1);
    run(&mut harness, 1);
    let _urgent = submit(&mut harness, 0, &[3; 600], 2);
    run(&mut harness, 4);
    let expected = [vec![256], vec![256], vec![88, 1], vec![1, 1, 64]];
    assert_eq!(harness.batches()[1..], expected);
}

#[test]
fn an_urgent_request_passes_a_long_backlog_and_a_step_stays_cheap() {
    let mut harness = Harness::new(100, 64, 2);
    let _rows: Vec<_> = (0..5000).map(|_| submit(&mut harness, 1, &[1], 20)).collect();
    run(&mut harness, 3);
    let urgent = submit(&mut harness, 0, &[2], 5);
    run(&mut harness, 1);
    assert_eq!(progress(&urgent), 1);
    let steps = work::measure(|| run(&mut harness, 10));
    assert!(steps < 10 * 1500, "{steps}");
}

#[test]
fn a_request_in_the_backlog_does_not_starve_behind_later_urgent_ones() {
    let mut harness = Harness::new(100, 64, 2);
    let row = submit(&mut harness, 1, &[1], 5);
    let _urgent: Vec<_> = (0..5000).map(|_| submit(&mut harness, 0, &[2], 20)).collect();
    run(&mut harness, PATIENCE);
    assert_eq!(progress(&row), 0);
    run(&mut harness, 6);
    assert!(has_ended(&row));
}

#[test]
fn under_a_flood_one_request_at_a_time_has_a_turn_and_an_endless_one_keeps_none_out() {
    let mut harness = Harness::new(100, 64, 2);
    harness.scheduling.priority = 1;
    let endless = harness.start(&[1], usize::MAX, shifting(128, 4));
    let rows = [endless, submit(&mut harness, 1, &[2], 99), submit(&mut harness, 50, &[3], 99)];
    for turns in [[1, 0, 0], [1, 0, 1], [1, 1, 1], [2, 1, 1]] {
        flood(&mut harness, PATIENCE + TURN_TOKENS);
        assert_eq!(rows.each_ref().map(progress), turns.map(|count| count * TURN_TOKENS));
    }
}

#[test]
fn requests_that_only_wait_for_their_equals_get_no_turn() {
    let mut harness = Harness::new(100, 64, 2);
    let running = [0, 1].map(|priority| submit(&mut harness, priority, &[1], 3 * PATIENCE));
    let waiting = submit(&mut harness, 1, &[2], 1);
    assert!(!running.iter().any(has_ended));
    run(&mut harness, 2 * PATIENCE);
    assert_eq!(progress(&waiting), 0);
}
