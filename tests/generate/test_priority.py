"""`priority`, from the option to the queues. The scheduler's own tests have the order of steps."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from rushlight import Grammar, Model, OverloadedError
from rushlight._work.lane import OLDEST_EVERY, Lane
from rushlight.server import create_app
from rushlight.testing import fake_model
from servers import serving

ENDLESS = {"ignore_eos": True, "overflow": "shift"}
SEEDED = {"seed": 3, "max_tokens": 40, "ignore_eos": True}
CHAT = [{"role": "user", "content": "Hi"}]


def test_a_full_queue_refuses_only_what_is_no_more_urgent_and_stays_bounded(model_file):
    with Model.load(model_file, max_concurrency=1, max_queue=1) as model, ExitStack() as streams:

        def is_accepted(priority):
            try:
                streams.enter_context(model.stream("x", priority=priority, **ENDLESS))
            except OverloadedError:
                return False
            return True

        asked = [9, 9, 9, 10, 8, 7, 6, 0, 0, 0, -1, -2, -3, -4, -5]
        assert list(filter(is_accepted, asked)) == [9, 9, 8, 7, 0, 0, -1, -2, -3, -4]


def test_an_urgent_request_passes_a_running_one(eventually):
    model = fake_model(["long " * 2000, "b"], max_concurrency=1, delay=0.002)
    with ThreadPoolExecutor(1) as pool, model, model.stream("x", priority=1) as slow:
        ending = pool.submit(slow.result)
        # It would pause at 64 tokens, and give up its slot, if nobody waited for its end.
        eventually(lambda: slow.usage.completion_tokens > 64)
        assert model.generate("y").text == "b"
        assert not ending.done()


def test_no_answer_changes_and_a_snapshot_keeps_no_priority(model_file):
    with Model.load(model_file, max_concurrency=2) as model:
        prompts = [f"row {number}" for number in range(8)]
        expected = [model.generate(it, **SEEDED).tokens for it in prompts]
        streams = [
            model.stream(it, priority=-at, **SEEDED).start() for at, it in enumerate(prompts)
        ]
        first = next(streams[1]).tokens
        snapshot = streams[1].snapshot()
        assert [stream.result().tokens for stream in streams] == expected
        assert "priority" not in snapshot._core.generation()
        assert first + model.resume(snapshot, priority=5).result().tokens == expected[1]


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/v1/chat/completions", {"messages": CHAT, "n": 2}),
        ("/v1/completions", {"prompt": "Hi"}),
        ("/v1/responses", {"input": "Hi"}),
        ("/v1/messages", {"messages": CHAT, "max_tokens": 9}),
        ("/completion", {"prompt": "Hi"}),
    ],
)
def test_every_generating_route_takes_a_priority(route, body):
    with fake_model(max_concurrency=1, max_queue=1) as model, serving(create_app(model)) as http:
        # Streams that nobody reads fill the queue.
        unread = [model.stream("x", grammar=Grammar.regex("a{99}")).start() for _ in range(2)]
        posted = [http.post(route, json=body | {"priority": it}) for it in (None, -1, 1.5)]
        assert [response.status_code for response in posted] == [429, 200, 400]
        assert model.requests[-1].options["priority"] == -1
        del unread


def test_a_lane_starts_urgent_work_first_and_the_oldest_now_and_then():
    lane, release, order = Lane("test", 1, None, 1.0), threading.Event(), []
    started = threading.Event()
    lane.submit(lambda: started.set() or release.wait(), 0)
    started.wait()
    futures = [lane.submit(lambda it=it: order.append(it), it) for it in [2, 1] + [0] * 20]
    release.set()
    for future in futures:
        future.result()
    assert [order.index(2), order.index(1)] == [OLDEST_EVERY - 2, 2 * OLDEST_EVERY - 2]


def test_a_lane_full_of_less_urgent_work_has_room():
    lane = Lane("test", 1, None, 1.0)
    with lane.place(1, 3), lane.place(1, 2), lane.place(1, 0):
        for refused in (3, 1, 0):
            with pytest.raises(OverloadedError), lane.place(1, refused):
                pass
