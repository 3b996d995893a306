"""Regular expressions against Python's `re`."""

import itertools
import json
import random
import re

import pytest

from rushlight import Grammar, GrammarError

# On these characters Python and ECMA-262 agree.
TEXTS = ["".join(cs) for size in range(5) for cs in itertools.product("ab1 ", repeat=size)]
ATOMS = [
    "a",
    "b",
    "1",
    " ",
    ".",
    r"\d",
    r"\D",
    r"\w",
    r"\W",
    r"\s",
    r"\S",
    "[ab]",
    "[^a]",
    r"[^\d]",
]
COUNTS = ["*", "+", "?", "*?", "{2}", "{1,2}", "{0,3}", "{2,}"]


def random_pattern(rng, depth=3):
    def inner():
        return random_pattern(rng, depth - 1)

    forms = [
        lambda: inner() + inner(),
        lambda: inner() + inner() + inner(),
        lambda: f"({inner()}|{inner()})",
        lambda: f"(?:{inner()}){rng.choice(COUNTS)}",
        lambda: rng.choice(ATOMS) + rng.choice(COUNTS),
        lambda: f"(?{rng.choice('=!')}{inner()}){inner()}",
        lambda: f"{inner()}(?<{rng.choice('=!')}{rng.choice(ATOMS)})",
        lambda: rng.choice(["^", "$", r"\b"]).join(rng.sample([inner(), ""], 2)),
    ]
    return rng.choice(forms)() if depth and rng.random() < 0.8 else rng.choice(ATOMS)


@pytest.mark.parametrize("searched", [False, True], ids=["whole", "in a schema"])
def test_random_patterns_match_what_python_matches(searched):
    rng, compared = random.Random(searched), 0
    for _ in range(200):
        pattern = random_pattern(rng)
        expected = list(
            filter(getattr(re.compile(pattern), "search" if searched else "fullmatch"), TEXTS)
        )
        try:
            if searched:
                grammar = Grammar.json_schema({"type": "string", "pattern": pattern})
            else:
                grammar = Grammar.regex(pattern)
        except GrammarError as error:
            assert "both ways" in str(error) or not expected, pattern  # noqa: PT017
            continue
        spell = json.dumps if searched else str
        assert [text for text in TEXTS if grammar.matches(spell(text))] == expected, pattern
        for text in (grammar.sample(seed=seed, max_size=400) for seed in range(10)):
            found = (
                re.search(pattern, json.loads(text)) if searched else re.fullmatch(pattern, text)
            )
            assert found, (pattern, text)
        compared += 1
    assert compared > 120


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (r"(?i)straße|[x-z]+", ["STRAßE", "xYz"], ["strasse"]),
        (r"(?s).", ["\n"], [""]),
        (r"a(?i:b)c", ["aBc"], ["Abc", "abC"]),
        (r"(?P<year>\d{4})-(?<month>\d\d)", ["2024-05"], ["24-05"]),
        (r"\Aa{,\}]\Z", ["a{,}]"], ["a"]),
        (r"\x41\u00e9\U0001F980\ud83e\udd80\t", ["Aé🦀🦀\t"], ["Aé🦀\t"]),
        (r"\p{Greek}+\P{L}", ["πλ!"], ["πλx"]),
        (r"[🦀-🦋]{2}", ["🦀🦋"], ["🦀", "🦀🦌"]),
        (r"", [""], ["a"]),
    ],
)
def test_syntax(pattern, good, bad):
    grammar = Grammar.regex(pattern)
    assert [text for text in good + bad if grammar.matches(text)] == good


@pytest.mark.parametrize(
    ("pattern", "disputed", "agreed"),
    [
        (r"\d", "٣", "3"),
        (r"\D", "٣", "é"),
        (r"\w", "é", "e"),
        (r"[^\w]", "é", "€"),
        (r"\s", "\x1c", "\u3000"),
        (r"\S", "\ufeff", "é"),
        (r".", "\r", "é"),
        (r"a$\n?", "a\n", "a"),
        (r"(?!\d).", "٣", "é"),
        (r"(?i)[^i]", "\u0131", "j"),
    ],
)
def test_where_dialects_differ_only_what_both_accept_is_allowed(pattern, disputed, agreed):
    grammar = Grammar.regex(pattern)
    assert grammar.matches(agreed)
    assert not grammar.matches(disputed)


@pytest.mark.parametrize("count", [2000, 2001, 100_000])
def test_counts_are_exact_at_any_size(count):
    grammar = Grammar.regex(f"^[0-9]{{0,{count}}};$")
    assert grammar.matches("7" * count + ";")
    assert not grammar.matches("7" * (count + 1) + ";")


@pytest.mark.parametrize(
    ("pattern", "column", "cause"),
    [
        ("^(ab$", 2, "never closed"),
        ("é)", 2, "closes no group"),
        ("a[bc", 2, "never closed"),
        ("a**", 3, "nothing to repeat"),
        ("a{3,2}", 2, "out of order"),
        ("[z-a]", 2, "out of order"),
        (r"(a)\1", 4, "backreference"),
        ("a++", 3, "possessive"),
        (r"\q", 1, "unknown"),
        (r"\u12", 1, "malformed"),
        ("(?m)^a", 1, "flag"),
        ("a\\", 2, "backslash"),
        pytest.param("(" * 50_000, 51, "limit of 50", id="deep"),
    ],
)
def test_an_error_gives_the_place_and_the_cause(pattern, column, cause):
    with pytest.raises(GrammarError, match=cause) as caught:
        Grammar.regex(pattern)
    assert (caught.value.line, caught.value.column) == (1, column)


@pytest.mark.parametrize("pattern", [r"(?=.*a.{40}$).*", r"\b((a{1000}){1000}){1000}"])
def test_assertions_that_need_a_huge_automaton_are_refused(pattern):
    with pytest.raises(GrammarError, match="size limit"):
        Grammar.regex(pattern)
