"""The prefix cache, and snapshots as the start of a prompt."""

import asyncio
import gc
import random

import pytest

from rushlight import AsyncModel, ContextLengthError, Model, Snapshot

# Equal logprobs show that the logits have the same bits.
EXACT = {"max_tokens": 8, "ignore_eos": True, "seed": 3, "logprobs": 3}
SYSTEM = {"role": "system", "content": "Be brief. " * 12}
QUESTION = {"role": "user", "content": "Well?"}


def tokens(count, seed=0):
    return random.Random(seed).choices(range(3, 259), k=count)


def computed(model, prompt, **options):
    """The reply, once `cached_tokens` has been held against the work that was done."""
    before = model.stats().prefill_tokens
    reply = model.generate(prompt, **EXACT | options)
    assert (
        model.stats().prefill_tokens - before
        == reply.usage.prompt_tokens - reply.usage.cached_tokens
    )
    return reply


@pytest.mark.parametrize("common", [0, 1, 31, 32, 33, 64, 299, 300])
def test_a_prefix_is_reused_to_the_token_and_changes_nothing(model, common):
    first = tokens(300)
    second = first[:common] + [0] * (common < 300) + tokens(5, 1) * (common < 300)
    cold = computed(model, first), computed(model, second, cache_salt="cold")
    warm = computed(model, second)
    assert [reply.usage.cached_tokens for reply in (*cold, warm)] == [0, 0, min(common, 299)]
    assert (computed(model, first), warm) == cold


def test_a_conversation_reuses_its_earlier_answers(model):
    reply = computed(model, tokens(50))
    assert computed(model, tokens(50) + reply.tokens + [5]).usage.cached_tokens == 50 + 7


def test_only_equal_salts_share(model):
    salts = [None, "", "a", "\ud800", "\\ud800"]
    model.logits(tokens(100))
    assert [computed(model, tokens(100), cache_salt=s).usage.cached_tokens for s in salts * 2] == [
        0
    ] * 5 + [99] * 5
    stats = model.stats()
    assert (stats.prompts, stats.cache_hits, stats.cache_hit_rate) == (10, 5, 0.495)
    assert stats.prefill_rate > 0 < stats.decode_rate


@pytest.mark.parametrize("salted", [False, True])
def test_requests_that_arrive_together_compute_their_prefix_once(model_file, salted):
    async def main():
        async with await AsyncModel.load(model_file) as model:
            asks = [(tokens(1500) + [n] * 9, str(n * salted)) for n in range(20)]
            replies = await asyncio.gather(
                *(model.generate(p, cache_salt=s, **EXACT) for p, s in asks)
            )
            assert model.stats().prefill_tokens == (20 * 1509 if salted else 1500 + 20 * 9)
            assert sum(r.usage.cached_tokens for r in replies) == model.stats().cached_tokens
            assert replies[7] == await model.generate(asks[7][0], cache_salt="alone", **EXACT)

    asyncio.run(main())


def test_the_cache_stays_within_the_budget_and_drops_the_least_recently_used(model_file):
    with Model.load(model_file, kv_memory=256 * 32 * 10) as model:
        found = []
        for seed in (0, 1, 2, 0, 3, 0, 1):
            found.append(computed(model, [seed, *tokens(80)]).usage.cached_tokens)
            stats = model.stats()
            assert stats.kv_bytes == 0 < stats.cache_bytes <= model.info.kv_memory
        assert found == [0, 0, 0, 80, 0, 80, 0]


@pytest.mark.parametrize("how", ["cancel", "aclose", "timeout", "drop"])
def test_a_retry_reuses_the_work_of_an_abandoned_prefill(model_file, eventually, how):
    start = tokens(500)

    async def main():
        async with await AsyncModel.load(model_file, context_length=600_000) as model:
            await model.prefill(start)
            # It is far longer than the test waits for.
            stream = model.stream(start + [5] * 500_000, timeout=1 if how == "timeout" else None)
            await stream.start()
            eventually(lambda: model.stats().prefill_tokens > 1000)
            if how == "drop":
                del stream
            elif how == "aclose":
                await stream.aclose()
            else:
                reader = asyncio.ensure_future(anext(stream))
                await asyncio.sleep(0)
                if how == "cancel":
                    reader.cancel()
                with pytest.raises(TimeoutError if how == "timeout" else asyncio.CancelledError):
                    await reader
            before = model.stats().prefill_tokens
            eventually(lambda: model.stats().running == 0)
            assert model.stats().prefill_tokens <= before + 256
            assert (await model.generate(start + [5] * 400, **EXACT)).usage.cached_tokens == 899
            assert (await model.generate([*start, 6], **EXACT)).usage.cached_tokens == 500

    asyncio.run(main())


def test_a_snapshot_of_messages_is_the_start_of_their_chat(model, model_file):
    snapshot = model.prefill([SYSTEM])
    assert (
        model.detokenize(snapshot.tokens) == f"<|im_start|>system\n{SYSTEM['content']}<|im_end|>\n"
    )
    with Model.load(model_file, threads=1, kernels="scalar") as other:
        reply = computed(other, [SYSTEM, QUESTION], snapshot=snapshot)
    assert reply.usage.cached_tokens == len(snapshot.tokens)
    assert reply == computed(model, [SYSTEM, QUESTION], cache_salt="cold")


@pytest.mark.parametrize("common", [0, 1, 32, 40, 96, 99, 100])
def test_a_loaded_snapshot_saves_what_it_shares_for_those_who_pass_it(model, common):
    snapshot = Snapshot.from_buffer(model.prefill(tokens(100), cache_salt="maker").to_bytes())
    prompt = tokens(100)[:common] + [0] * 50
    first, again = (computed(model, prompt, snapshot=snapshot) for _ in range(2))
    without = computed(model, prompt)
    assert first == again == without
    assert (first.usage.cached_tokens, again.usage.cached_tokens) == (common, common + 49)
    assert without.usage.cached_tokens == (0 if common else 49)
    assert snapshot.to_bytes() == model.prefill(tokens(100), cache_salt="new").to_bytes()


def test_snapshots_share_pages_but_take_nothing_from_the_budget(model_file):
    with Model.load(model_file, kv_memory=256 * 128) as model:
        snapshots = [model.prefill(tokens(128, seed)) for seed in range(5)]
        with pytest.raises(ContextLengthError):
            model.prefill(tokens(129))
        reply = computed(model, tokens(100), snapshot=snapshots[0])
        assert reply.usage.cached_tokens == 99
        assert reply == computed(model, tokens(100), cache_salt="cold")
    del model
    gc.collect()
    assert Snapshot.from_buffer(snapshots[4].to_bytes()).tokens == tokens(128, 4)


def test_wrong_arguments_are_named(model):
    for call, error, cause in [
        (lambda: model.generate("a", snapshot="file"), TypeError, "must be a Snapshot"),
        (lambda: model.generate("a", cache_salt=5), TypeError, "cache_salt"),
        (lambda: model.prefill("a", max_tokens=1), TypeError, "unexpected option"),
        (lambda: model.prefill([]), ValueError, "empty"),
        (lambda: model.resume("file").start(), TypeError, "must be a Snapshot"),
        (lambda: Snapshot.from_buffer("text"), TypeError, "bytes-like"),
        (lambda: Snapshot.from_buffer(memoryview(bytes(99))[::2]), ValueError, "contiguous"),
    ]:
        with pytest.raises(error, match=cause):
            call()
