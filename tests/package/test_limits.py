"""The limits of docs/limits.md, at each one and just past it.

Those on expressions, left recursion and work are with the tests of GBNF and of schemas.
"""

import struct

import pytest

from rushlight import (
    Grammar,
    GrammarError,
    Model,
    ModelLoadError,
    SnapshotError,
    Vocabulary,
)
from rushlight._grammar import cache as grammar_cache


def nested_text(levels):
    return Grammar.json_schema('{"default":' + "[" * (levels - 1) + "1" + "]" * (levels - 1) + "}")


def references(levels):
    definitions = {f"{n}": {"$ref": f"#/$defs/{n + 1}"} for n in range(1, levels)}
    return Grammar.json_schema(
        {"$ref": "#/$defs/1", "$defs": definitions | {f"{levels}": {"type": "integer"}}}
    )


def cases(count):
    rows = next(n for n in range(2, count) if count % n == 0)
    least = [{"minLength": 1 + n} for n in range(rows)]
    most = [{"maxLength": 100 + n} for n in range(count // rows)]
    return Grammar.json_schema({"allOf": [{"anyOf": least}, {"anyOf": most}]})


def overlapping_names(count):
    patterns = {chr(97 + n): {"minLength": 1 + n} for n in range(count)}
    return Grammar.json_schema({"patternProperties": patterns})


def unevaluated(count):
    options = [{"properties": {f"p{n}": {}}} for n in range(count)]
    return Grammar.json_schema(
        {"type": "integer", "anyOf": options, "unevaluatedProperties": False}
    )


def address(length):
    return Grammar.json_schema({"$id": "a" * length})


def groups(levels):
    return Grammar.regex("(" * levels + "1" + ")" * levels)


def states(count):
    return Grammar.regex(f"(?=1)1{{1,{count - 1}}}")


def digits(count):
    return Grammar.json_schema(f'{{"enum": [1, 1{"0" * (count - 1)}]}}')


def gbnf_count(most):
    return Grammar.gbnf(f'root ::= "1"{{1,{most}}}')


def regex_count(most):
    return Grammar.regex(f"1{{1,{most}}}")


@pytest.mark.parametrize(
    ("build", "most", "named"),
    [
        (nested_text, 128, "limit of 128 levels"),
        (references, 128, "limit of 128 levels"),
        (cases, 4096, "limit of 4096 cases"),
        (overlapping_names, 8, "limit of 256"),
        (unevaluated, 8, "limit of 256 combinations"),
        (address, 4096, "limit of 4096 bytes"),
        (digits, 309, "limit of a double"),
        (groups, 50, "limit of 50"),
        (states, 20_000, "limit of 20000 states"),
        (gbnf_count, 2**32 - 1, "limit of 4294967295"),
        (regex_count, 2**32 - 1, "limit of 4294967295"),
    ],
)
def test_a_grammar_compiles_up_to_a_limit_and_no_further(build, most, named):
    assert build(most).matches("1")
    with pytest.raises(GrammarError, match=named):
        build(most + 1)


def test_the_work_of_fitting_a_pattern_to_a_length():
    # These lengths come round together only after their product.
    pattern = "^(?:(?:a{101})*|(?:b{103})*|(?:c{107})*|(?:d{109})*)$"
    with pytest.raises(GrammarError, match="limit of 50000000 steps"):
        Grammar.json_schema({"pattern": pattern, "minLength": 101_000, "maxLength": 101_000})


def test_the_bytes_in_a_token():
    vocabulary = Vocabulary([b"", b"a" * 65_535], eos=0)
    assert Grammar.regex("a+").matcher(vocabulary).accept(1)
    with pytest.raises(GrammarError, match="limit of 65535 bytes"):
        Vocabulary([b"", b"a" * 65_536], eos=0)


def test_the_characters_in_a_sample():
    source = f'root ::= "{"a" * 1000}"{{10000}}'
    assert len(Grammar.gbnf(source).sample(max_size=10**9)) == 10_000_000
    with pytest.raises(GrammarError, match=r"limit of 10000000$"):
        Grammar.gbnf(source + ' "a"').sample(max_size=10**9)


def test_the_cache_of_grammars_drops_the_one_used_longest_ago():
    first, second, *_ = [Grammar.choice([f"cached {n}"])._core for n in range(128)]
    assert Grammar.choice(["cached 0"])._core is first
    Grammar.choice(["cached 128"])
    assert Grammar.choice(["cached 0"])._core is first
    assert Grammar.choice(["cached 1"])._core is not second


def test_the_cache_of_grammars_drops_them_by_their_bytes_too(monkeypatch):
    recipes = [("choice", ((letter * 10_000,),)) for letter in "abc"]
    get = grammar_cache._Cache().get
    first, second = map(get, recipes[:2])
    monkeypatch.setattr(grammar_cache, "MAX_BYTES", 2 * grammar_cache._size(recipes[0], first))
    get(recipes[2])
    assert get(recipes[1]) is second
    assert get(recipes[0]) is not first


def test_the_options_in_a_snapshot(model):
    with model.stream([5], max_tokens=1, stop="x" * 100_000_000) as stream:
        snapshot = stream.snapshot()
    with pytest.raises(SnapshotError, match="limit of 100000000 bytes"):
        snapshot.to_bytes()


@pytest.mark.parametrize(
    ("option", "most"),
    [
        ("context_length", 2**24),
        ("threads", 1024),
        ("max_concurrency", 2**16),
        ("batch_tokens", 2**16),
    ],
)
def test_an_option_of_a_load_past_its_limit(model_file, option, most):
    with pytest.raises(ValueError, match=f"{option} is {most + 1}.* {most}"):
        Model.load(model_file, **{option: most + 1})


def test_one_tool_too_many(model):
    tools = [{"type": "function", "function": {"name": f"f{n}"}} for n in range(129)]
    assert model.tokenize([{"role": "user", "content": "?"}], tools=tools[:128])
    with pytest.raises(ValueError, match="at most 128"):
        model.tokenize([{"role": "user", "content": "?"}], tools=tools)


def test_a_gguf_file_past_its_limits(tmp_path):
    nested = struct.pack("<QQQ1sI", 0, 1, 1, b"k", 9) + struct.pack("<IQ", 9, 1) * 9
    for rest, cause in [
        (struct.pack("<QQ", 2**20 + 1, 0), "tensor count is 1048577"),
        (nested, "more than 8 deep"),
    ]:
        (path := tmp_path / "m.gguf").write_bytes(b"GGUF\3\0\0\0" + rest)
        with pytest.raises(ModelLoadError, match=cause):
            Model.load(path)
