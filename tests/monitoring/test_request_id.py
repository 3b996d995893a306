"""A request has the id that its caller gave it, or a drawn one."""

import pytest

from rushlight.testing import fake_model


def test_a_reply_has_the_given_id_or_a_new_one():
    with fake_model(["a"] * 3) as model:
        given = model.generate("Hi", seed=1, request_id="order-17")
        stream = model.stream("Hi", seed=1)
        known_before_the_start = stream.request_id
        drawn, another = stream.result(), model.generate("Hi", seed=1)
    assert given.request_id == "order-17"
    assert drawn.request_id == known_before_the_start != another.request_id
    assert given == drawn == another


def test_a_snapshot_does_not_keep_the_id():
    with fake_model(["Hello there."]) as model, model.stream("Hi", request_id="first") as stream:
        next(stream)
        snapshot = stream.snapshot()
        assert model.resume(snapshot).result().request_id.startswith("req_")
        assert model.resume(snapshot, request_id="second").result().request_id == "second"
    assert "first" not in snapshot._core.generation()


@pytest.mark.parametrize("bad", ["", "two\nlines", "x" * 257, "\ud800", 7])
def test_an_id_that_would_spoil_a_log_is_refused(bad):
    with fake_model() as model, pytest.raises((ValueError, TypeError), match="request_id must"):
        model.generate("Hi", request_id=bad)
