"""Any mix of requests, cancellations and snapshots under a tiny budget gives the solo answers."""

from dataclasses import dataclass
from itertools import islice

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    Bundle,
    RuleBasedStateMachine,
    consumes,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

from rushlight import Model, Snapshot

CONTEXT, PAGE = 96, 32 * 256
prompts = st.builds(
    lambda token, length, end: [token] * length + end,
    st.integers(3, 4),
    st.sampled_from([0, 20, 31, 32, 45, 64, 90]),
    st.lists(st.integers(5, 7), min_size=1, max_size=5),
)
salts = st.sampled_from([None, "a"])


@dataclass
class Reading:
    stream: object
    expected: list
    """The logprobs that are still to come, which hold the tokens too."""


def test_every_answer_equals_its_solo_run_and_no_page_leaks(model_file, eventually):
    reference = Model.load(model_file, context_length=CONTEXT, threads=1)
    totals = []

    class Machine(RuleBasedStateMachine):
        readings, stream_snapshots, snapshots = (
            Bundle("readings"),
            Bundle("stream_snapshots"),
            Bundle("snapshots"),
        )
        model = None

        @initialize(
            pages=st.integers(3, 6), places=st.integers(1, 4), batch=st.sampled_from([7, 256])
        )
        def load(self, pages, places, batch):
            self.pages, self.open = pages, []
            limits = {"kv_memory": pages * PAGE, "max_concurrency": places, "batch_tokens": batch}
            self.model = Model.load(model_file, context_length=CONTEXT, threads=1, **limits)

        def watch(self, stream, expected):
            self.open.append(Reading(stream.start(), expected))
            return self.open[-1]

        @rule(
            target=readings,
            prompt=prompts,
            salt=salts,
            count=st.integers(0, 90),
            start=st.none() | snapshots,
        )
        def submit(self, prompt, salt, count, start):
            options = {"max_tokens": count, "seed": count, "ignore_eos": True, "logprobs": 1}
            solo = reference.generate(prompt, cache_salt=repr([prompt, count]), **options)
            return self.watch(
                self.model.stream(prompt, cache_salt=salt, snapshot=start, **options), solo.logprobs
            )

        @rule(prompt=prompts, salt=salts, start=st.none() | snapshots)
        def evict_by_running_past_the_context(self, prompt, salt, start):
            options = {"max_tokens": 150, "seed": 0, "ignore_eos": True, "overflow": "shift"}
            solo = reference.generate(prompt, cache_salt=repr(prompt), **options)
            assert self.model.generate(prompt, cache_salt=salt, snapshot=start, **options) == solo

        @rule(reading=readings, count=st.integers(1, 40))
        def read(self, reading, count):
            got = [entry for chunk in islice(reading.stream, count) for entry in chunk.logprobs]
            assert got == reading.expected[:count]
            reading.expected = reading.expected[count:]

        @rule(reading=consumes(readings))
        def cancel(self, reading):
            reading.stream.close()
            reading.expected = []

        @rule(target=snapshots, prompt=prompts, salt=salts, start=st.none() | snapshots)
        def prefill(self, prompt, salt, start):
            return self.model.prefill(prompt, cache_salt=salt, snapshot=start)

        @rule(target=snapshots, snapshot=snapshots | stream_snapshots.map(lambda taken: taken[0]))
        def store(self, snapshot):
            return Snapshot.from_buffer(snapshot.to_bytes())

        @rule(target=stream_snapshots, reading=readings)
        def snapshot(self, reading):
            return reading.stream.snapshot(), reading.expected

        @rule(target=readings, taken=stream_snapshots, salt=salts, stored=st.booleans())
        def restore(self, taken, salt, stored):
            snapshot = self.store(taken[0]) if stored else taken[0]
            return self.watch(self.model.resume(snapshot, cache_salt=salt), taken[1])

        @invariant()
        def the_budget_holds(self):
            stats = self.model.stats()
            assert stats.kv_bytes + stats.cache_bytes <= self.pages * PAGE

        def teardown(self):
            if self.model is None:
                return
            with self.model as model:
                for reading in self.open:
                    self.read(reading, CONTEXT)
                eventually(lambda: model.stats().kv_bytes == 0)
                totals.append(model.stats())
                # A page that leaked would make one of these push out another.
                for expected in (0, 1):
                    for token in range(self.pages):
                        before = model.stats().cache_hits
                        model.prefill([100 + token])
                        assert model.stats().cache_hits - before == expected

    with reference:
        run_state_machine_as_test(
            Machine, settings=settings(max_examples=60, stateful_step_count=40)
        )
    assert any(stats.prefill_tokens > stats.prompt_tokens - stats.cached_tokens for stats in totals)
    assert any(stats.cached_tokens > 100 for stats in totals)
