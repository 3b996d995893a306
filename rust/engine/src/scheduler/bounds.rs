//! Requests that invite work or memory out of proportion to their tokens. Nothing is timed.

use std::task::{Poll, Waker};
use std::time::Duration;

use rushlight_grammar::{Grammar, Vocabulary};
use rushlight_plan::{Error, Token};

use super::fake_model::{FakeModel, VOCABULARY};
use super::harness::{Harness, MASK_CAPACITY, Setup, has_ended, shifting};
use crate::decode::{INLINE_STEPS_PER_BATCH, MIN_INLINE_STEPS};
use crate::{Generation, RequestHandle, work};

/// The letters, and a token that takes a grammar many steps to read.
fn with_long_token() -> Vocabulary {
    let tokens = b"abcdefghijklmnopqrstuvwxyz".chunks(1).chain([&[b'a'; 5000][..]]);
    Vocabulary::new(tokens, &[], &[]).unwrap()
}

/// Starts `count` requests whose mask after `quick` tokens is beyond the limit on work.
fn stall(
    harness: &mut Harness,
    count: usize,
    prompt: &[Token],
    quick: usize,
) -> Vec<RequestHandle> {
    let gbnf = format!("root ::= \"b\"{{{quick}}} x\nx ::= x x x | x x | \"a\"");
    let (grammar, vocabulary) = (Grammar::gbnf(&gbnf).unwrap(), with_long_token());
    (0..count).map(|_| harness.constrain_by(prompt, 10, &grammar, &vocabulary)).collect()
}

/// Steps until `is_done`, and sleeps while only the mask pool has work.
fn run_until(harness: &mut Harness, mut is_done: impl FnMut(&Harness) -> bool) {
    for _ in 0..60_000 {
        if is_done(harness) {
            return;
        } else if !harness.step() {
            std::thread::park_timeout(Duration::from_millis(1));
        }
    }
    panic!("the condition never came true");
}

#[test]
fn slow_masks_take_a_bounded_part_of_a_step_and_no_slot_and_end_with_their_requests() {
    let mut harness = Harness::new(100, 64, 1);
    let stalled = stall(&mut harness, 256, &[1], 0);
    harness.step();
    let inline = harness.scheduler.masks().inline_steps();
    assert!(inline > INLINE_STEPS_PER_BATCH / 2);
    assert!(inline <= INLINE_STEPS_PER_BATCH + 256 * MIN_INLINE_STEPS);
    let stats = harness.scheduler.stats();
    assert_eq!((stats.running, stats.waiting, stats.waiting_for_mask), (0, 256, 256));

    let other = harness.generate(&[2], 20);
    assert_eq!(harness.finish(&other), Ok(harness.solo(&[2], 20)));
    drop(stalled);
    harness.step();
    // Only the slices that were running are left, until their next checkpoints.
    assert!(harness.scheduler.masks().load().0 <= 3);
    run_until(&mut harness, |it| it.scheduler.masks().load() == (0, 0));
}

#[test]
fn a_request_with_somewhat_slow_masks_ends_before_any_very_slow_one() {
    let answers = [0, MASK_CAPACITY].map(|crowd| {
        let mut harness = Harness::new(100, 64, 1);
        let stalled = stall(&mut harness, crowd, &[1], 0);
        let grammar = Grammar::gbnf("root ::= \"a\"{6000} | [b-z]{20}").unwrap();
        let other = harness.constrain_by(&[2], 20, &grammar, &with_long_token());
        run_until(&mut harness, |_| has_ended(&other));
        // The pool was full, so the slow grammar's newest request has made room.
        let ends = stalled.iter().filter_map(|it| it.poll_end(Waker::noop()).err());
        let shed = [Error::Overloaded { limit: MASK_CAPACITY }];
        assert_eq!(ends.collect::<Vec<_>>(), shed[..crowd.min(1)]);
        harness.finish(&other).unwrap()
    });
    assert_eq!((&answers[0], answers[0].len()), (&answers[1], 20));
}

#[test]
fn a_request_that_waits_long_for_a_mask_gives_its_pages_to_a_younger_one() {
    let mut harness = Harness::new(4, 64, 4);
    let stalled = stall(&mut harness, 1, &[1; 100], 2);
    harness.settle();
    let other = harness.generate(&[2; 100], 5);
    harness.settle();
    assert_eq!(harness.scheduler.stats().generated_tokens, 2);
    assert_eq!(harness.finish(&other), Ok(harness.solo(&[2; 100], 5)));
    assert!(!has_ended(&stalled[0]));
}

#[test]
fn a_repeat_penalty_over_all_tokens_costs_each_token_at_most_the_vocabulary() {
    let (mut harness, mut generation) = (Harness::new(2, 64, 1), Generation::default());
    (generation.sampling.repeat_penalty, generation.sampling.repeat_last_n) = (1.1, 1 << 31);
    let handle = harness.start_with(generation, &[1], 30_000, shifting(64, 4));
    let steps = work::measure(|| assert_eq!(harness.finish(&handle).unwrap().len(), 30_000));
    assert!((30_000..30_000 * (VOCABULARY + 10)).contains(&steps), "{steps}");
}

#[test]
fn streams_that_are_read_in_turn_with_room_for_one_context_prefill_little() {
    for (windows, recurrent) in [(&[None][..], false), (&[None], true), (&[None, Some(40)], false)]
    {
        for (prompt_len, count) in [(600, 400), (10, 1000)] {
            let model = FakeModel::new(windows, recurrent);
            let budget = model.layout.bytes(&model.layout.peak_pages(1024, 32));
            let mut harness = Harness::with(Setup {
                model,
                budget,
                context: 1024,
                batch_tokens: 64,
                slots: 4,
                drafts: false,
                draft_model: None,
                overlaps_masks: false,
            });
            let prompts = [1, 2].map(|token| vec![token; prompt_len]);
            let streams = prompts.each_ref().map(|prompt| harness.generate(prompt, count));
            for stream in streams.iter().cycle().take(2 * count) {
                harness.settle();
                assert!(matches!(stream.poll_chunk(Waker::noop()), Ok(Poll::Ready(Some(_)))));
            }
            for (prompt, stream) in prompts.iter().zip(&streams) {
                assert_eq!(stream.received().unwrap().tokens, harness.solo(prompt, count));
            }
            let again = harness.scheduler.stats().prefill_tokens as usize - 2 * prompt_len;
            assert!((1..2 * (prompt_len + count)).contains(&again), "{again}");
        }
    }
}

#[test]
fn a_step_looks_at_only_the_head_of_a_long_queue_which_keeps_its_order() {
    let mut harness = Harness::new(100, 64, 2);
    let mut handles: Vec<_> = (0..5000).map(|number| harness.generate(&[number % 26], 2)).collect();
    let steps = work::measure(|| (0..10).for_each(|_| _ = harness.step()));
    assert!(steps < 10 * 1000, "{steps}");

    handles.truncate(1000);
    (0..20).for_each(|_| _ = harness.step());
    let stats = harness.scheduler.stats();
    assert!(stats.waiting + stats.running <= 1000 - 28, "{stats:?}");
    (0..600).for_each(|_| _ = harness.step());
    let ended: Vec<_> = handles.iter().map(has_ended).collect();
    assert!(ended[600] && !ended[700] && ended.is_sorted_by(|older, younger| older >= younger));
    assert_eq!(harness.finish(&handles[999]), Ok(harness.solo(&[999 % 26], 2)));
}

#[test]
fn a_group_that_fills_the_batch_or_the_memory_makes_room_for_a_later_request() {
    for (pages, slots) in [(100, 4), (8, 16)] {
        let mut harness = Harness::new(pages, 256, slots);
        harness.scheduling.group = Some(7);
        let choices = [1, 2, 3, 4].map(|token| harness.generate(&[token; 33], 30));
        (0..3).for_each(|_| _ = harness.step());
        assert_eq!(harness.batches().last().unwrap().len(), 4);

        harness.scheduling.group = None;
        let other = harness.generate(&[5], 3);
        (0..4).for_each(|_| _ = harness.step());
        assert!(has_ended(&other) && !choices.iter().any(has_ended));
        for (token, choice) in (1..).zip(&choices) {
            assert_eq!(harness.finish(choice), Ok(harness.solo(&[token; 33], 30)));
        }
    }
}

#[test]
fn a_group_does_not_starve_behind_later_requests() {
    let mut harness = Harness::new(100, 64, 1);
    harness.scheduling.group = Some(7);
    let choices = [1, 2, 3].map(|token| harness.generate(&[token], 2));
    harness.scheduling.group = None;
    let later = [4; 10].map(|token| harness.generate(&[token], 2));
    (0..7).for_each(|_| _ = harness.step());
    assert!(choices.iter().all(has_ended) && !later.iter().any(has_ended));
}
