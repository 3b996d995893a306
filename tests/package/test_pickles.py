"""Pickles that version 0.1.0 wrote still load. Their file is never made anew."""

import pickle

import pytest

import rushlight
from families import EXPECTED
from rushlight import Chunk, Grammar, Logprob, OutputError, ToolCall, ToolCallDelta, Usage
from rushlight.server import Limits
from scripts import run_script

FILE = EXPECTED / "values-0.1.0.pickle"


@pytest.fixture(scope="module")
def stored():
    return pickle.loads(FILE.read_bytes())


def test_they_load_in_a_process_that_has_not_imported_the_package():
    code = """
        import pathlib, pickle, sys
        print(pickle.loads(pathlib.Path(sys.argv[1]).read_bytes())["resumed"].parsed)
    """
    assert run_script(code, FILE) == "[1, 2, 3]\n"


def test_public_classes_and_functions_are_found(stored):
    assert len(stored["public"]) > 30
    assert stored["public"] == {name: getattr(rushlight, name) for name in stored["public"]}


def test_replies_keep_their_fields_and_their_parser(stored):
    reply = stored["reply"]
    assert (reply.text, reply.parsed, reply.seed) == ("[1, 2, 3]", [1, 2, 3], 7)
    assert reply.usage == Usage(2, 0, len(reply.tokens))
    assert reply.timings.total > 0
    assert b"".join(entry.bytes for entry in reply.logprobs) == b"[1, 2, 3]"
    assert (stored["resumed"].text, stored["resumed"].parsed) == (", 2, 3]", [1, 2, 3])
    with pytest.raises(OutputError, match="max_tokens"):
        _ = stored["cut short"].parsed


def test_other_values_keep_their_fields(stored):
    delta = ToolCallDelta(0, "call_1", "time", "{}")
    assert stored["chunk"] == Chunk("a", [5], [Logprob(5, "a", b"a", -0.5)], "hm", [delta])
    assert stored["call"] == ToolCall("call_1", "time", "{}")
    assert stored["limits"] == Limits(choices=3)
    assert (stored["info"].architecture, stored["info"].context_length) == ("llama", 64)
    assert (stored["info"].pooling, stored["info"].cache_groups) == ("mean", ())
    assert (stored["stats"].prompts, stored["stats"].prompt_tokens) == (1, 2)
    assert (stored["divergence"].tokens, stored["divergence"].same_top) == (2, 1)


def test_grammars_and_snapshots_work(stored, model):
    assert all(isinstance(grammar, Grammar) for grammar in stored["grammars"])
    assert [(it.matches("12"), it.matches("x")) for it in stored["grammars"]] == [(True, False)] * 4
    reply = model.generate([5, 6, 7], snapshot=stored["snapshot"], max_tokens=1)
    assert reply.usage.cached_tokens == 2


def test_errors_keep_their_details(stored):
    grammar, mismatch, length = stored["errors"]
    assert (str(grammar), grammar.line, grammar.column, grammar.pointer) == ("bad", 1, 2, "/a")
    assert (mismatch.offset, mismatch.expected) == (3, "a digit")
    assert (length.prompt_tokens, length.context_length) == (70, 64)
