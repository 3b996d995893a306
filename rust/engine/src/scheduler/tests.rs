//! The scheduler, stepped by hand.

use std::task::Waker;
use std::time::Duration;

use rushlight_plan::{Error, Token};

use super::harness::{Harness, POISON, VOCABULARY, salted, shifting, solo, solo_in};
use crate::cache::CacheOptions;
use crate::output_queue::{CAPACITY, FinalOutput};

#[test]
fn a_long_prompt_is_chunked_beside_running_streams_and_short_prompts_pass_it() {
    let mut harness = Harness::new(100, 21, 4);
    let _stream = harness.generate(&[1], 50);
    harness.step();
    let _prompts = [
        harness.generate(&[2; 60], 1),
        harness.generate(&[3; 40], 1),
        harness.generate(&[4; 3], 1),
    ];
    (0..3).for_each(|_| _ = harness.step());
    assert_eq!(harness.batches(), [vec![1], vec![1, 10, 7, 3], vec![1, 10, 10], vec![1, 10, 10]]);
}

#[test]
fn requests_beyond_the_concurrency_wait_their_turn() {
    let mut harness = Harness::new(100, 64, 2);
    let _handles = [1, 2, 3].map(|len| harness.generate(&vec![len as Token; len], len));
    harness.settle();
    assert_eq!(harness.batches(), [vec![1, 2], vec![1, 3], vec![1], vec![1]]);
}

#[test]
fn the_two_sequences_of_a_guided_request_share_a_slot_and_their_batches() {
    let mut harness = Harness::new(100, 64, 1);
    let (guided, _next) =
        (harness.guide([&[1; 5], &[2; 3]], 3, CacheOptions::default()), harness.generate(&[3], 1));
    assert_eq!(harness.finish(&guided), Ok(solo(&[2; 3], 3)));
    assert_eq!(harness.batches(), [vec![5, 3], vec![1, 1], vec![1, 1], vec![1]]);
    assert_eq!(harness.scheduler.stats().generated_tokens, 4);
}

#[test]
fn a_negative_sequence_that_got_ahead_does_not_keep_the_pages_that_the_other_needs() {
    let mut harness = Harness::new(8, 256, 4);
    let _leader = harness.generate(&[1; 66], 1);
    let guided =
        harness.guide([&[&[1; 64][..], &[2; 120]].concat(), &[3; 140]], 3, CacheOptions::default());
    assert_eq!(harness.finish(&guided), Ok(solo(&[3; 140], 3)));
}

#[test]
fn an_unread_stream_pauses_alone_and_gives_up_its_slot() {
    let mut harness = Harness::new(100, 64, 1);
    let (unread, other) = (harness.generate(&[1], 500), harness.generate(&[2], 200));
    assert_eq!(harness.finish(&other), Ok(solo(&[2], 200)));
    let stats = harness.scheduler.stats();
    assert_eq!((stats.paused, stats.generated_tokens), (1, 200 + CAPACITY as u64));
    assert_eq!(harness.finish(&unread), Ok(solo(&[1], 500)));
}

#[test]
fn dropping_a_handle_stops_a_prefill_within_its_chunk() {
    let mut harness = Harness::new(200, 64, 4);
    let handle = harness.generate(&[1; 4000], 10);
    harness.step();
    drop(handle);
    harness.settle();
    assert_eq!((harness.batches(), harness.scheduler.stats().kv_pages), (vec![vec![64]], 0));
}

#[test]
fn a_panic_fails_its_batch_and_the_next_request_works() {
    let mut harness = Harness::new(10, 64, 1);
    let (poisoned, next) = (harness.generate(&[POISON], 5), harness.generate(&[1], 5));
    assert!(
        matches!(harness.finish(&poisoned), Err(Error::Failed(message)) if message.contains("poisoned"))
    );
    assert_eq!(harness.finish(&next), Ok(solo(&[1], 5)));
}

#[test]
fn beside_a_stream_a_prompt_goes_in_small_chunks() {
    let mut harness = Harness::new(100, 512, 4);
    let _stream = harness.generate(&[1], 3);
    harness.step();
    let _prompt = harness.generate(&[2; 1000], 1);
    harness.settle();
    assert_eq!(harness.batches(), [vec![1], vec![1, 128], vec![1, 128], vec![512], vec![232]]);
}

#[test]
fn requests_that_arrive_together_compute_their_prefix_once() {
    let mut harness = Harness::new(20, 64, 8);
    let prompts = [1, 2, 3, 4, 5].map(|last| [&[7; 300][..], &[last; 10]].concat());
    let handles = prompts.each_ref().map(|prompt| harness.generate(prompt, 5));
    for (prompt, handle) in prompts.iter().zip(handles) {
        assert_eq!(harness.finish(&handle), Ok(solo(prompt, 5)));
    }
    assert_eq!(harness.scheduler.stats().prefill_tokens, 300 + 5 * 10);
}

#[test]
fn the_cache_keeps_salts_apart_and_drops_the_end_of_what_was_used_last_longest_ago() {
    let mut harness = Harness::new(9, 64, 1);
    let prompt = [3; 100];
    assert_eq!(["a", "b", "a"].map(|salt| harness.cached(&prompt, salted(salt))), [0, 0, 99]);
    assert_eq!(harness.cached(&prompt[..90], CacheOptions::default()), 0);
    assert_eq!(["a", "b"].map(|salt| harness.cached(&prompt, salted(salt))), [99, 32]);
}

#[test]
fn a_shift_waits_for_the_reader_and_its_pages_go_only_after_a_grace() {
    let mut harness = Harness::new(2, 64, 4);
    let stream = harness.start(&[1; 60], 200, shifting(64, 4));
    harness.settle();
    assert_eq!(harness.scheduler.stats().generated_tokens, 5);
    (0..5).for_each(|_| _ = stream.poll_chunk(Waker::noop()));
    harness.settle();
    let other = harness.generate(&[2], 3);
    harness.settle();
    assert_eq!(harness.scheduler.stats().generated_tokens, 35);

    harness.now = harness.scheduler.deadline(harness.now).unwrap() + Duration::from_millis(1);
    assert_eq!(harness.finish(&other), Ok(solo(&[2], 3)));
    assert_eq!(harness.finish(&stream), Ok(solo_in(64, 4, &[1; 60], 200)));
}

#[test]
fn any_load_under_a_tiny_budget_gives_solo_answers_and_leaks_nothing() {
    let (mut recomputed, mut shared) = (0, 0);
    for seed in 0..300 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let pages = rng.usize(6..12);
        let mut harness = Harness::new(pages, rng.usize(1..50), rng.usize(1..6));
        let mut requests = Vec::new();
        for _ in 0..12 {
            let mut prompt = vec![rng.u32(..2); rng.usize(..80)];
            prompt.extend((0..rng.usize(1..10)).map(|_| rng.u32(..3)));
            let (count, context, keep) = (rng.usize(..100), rng.usize(90..=96), rng.usize(..90));
            let other = vec![rng.u32(..2); rng.usize(1..90)];
            let (handle, expected) = match rng.u8(..7) {
                0 => (harness.logits(&prompt, CacheOptions::default()), Vec::new()),
                2 => (harness.logits(&prompt, salted("windows")), Vec::new()),
                3 => (
                    harness.guide([&prompt, &other], count, CacheOptions::default()),
                    solo(&other, count),
                ),
                4 => (
                    harness.guide([&prompt, &other], count, shifting(context, keep)),
                    solo_in(context, keep, &other, count),
                ),
                1 => (
                    harness.start(&prompt, 2 * count, shifting(context, keep)),
                    solo_in(context, keep, &prompt, 2 * count),
                ),
                _ => (harness.generate(&prompt, count), solo(&prompt, count)),
            };
            requests.push((prompt, handle, expected));
            for _ in 0..rng.usize(..60) {
                harness.step();
                harness.now += Duration::from_millis(300);
                _ = requests[rng.usize(..requests.len())].1.poll_chunk(Waker::noop());
            }
            if rng.u8(..5) == 0 {
                requests.swap_remove(rng.usize(..requests.len()));
            }
        }
        rng.shuffle(&mut requests);
        for (prompt, handle, expected) in requests {
            assert_eq!(harness.finish(&handle), Ok(expected), "seed {seed}");
            if let Ok(FinalOutput::Numbers(rows)) = handle.take_final_output() {
                let best =
                    |row: &[f32]| row.iter().position(|&logit| logit == 1.0).unwrap() as Token;
                let expected =
                    (prompt.len() / 2 + 1..=prompt.len()).map(|len| solo(&prompt[..len], 1)[0]);
                assert!(rows.chunks(VOCABULARY).map(best).eq(expected), "seed {seed}");
            }
        }
        let stats = harness.scheduler.stats();
        recomputed += usize::from(stats.prefill_tokens > stats.prompt_tokens);
        shared += usize::from(stats.cached_tokens > 100);
        // A request that needs every page gets them.
        assert_eq!(harness.cached(&vec![9; 32 * pages], CacheOptions::default()), 0);
    }
    assert!(recomputed > 50 && shared > 50, "the budget must force evictions, and allow sharing");
}

#[test]
fn a_preempted_stream_takes_its_pages_back_from_a_younger_one() {
    let mut harness = Harness::new(4, 64, 4);
    let older = harness.generate(&[1], 120);
    harness.settle();
    let endless = harness.start(&[2], usize::MAX, shifting(128, 4));
    _ = endless.poll_end(Waker::noop());
    (0..200).for_each(|_| _ = harness.step());
    _ = older.poll_end(Waker::noop());
    (0..200).for_each(|_| _ = harness.step());
    assert!(older.poll_end(Waker::noop()).unwrap().is_ready());
}
