"""Hypothesis strategies for testing grammars, and the code that reads what they allow.

```python
@given(from_grammar(grammar))
def test_the_parser_takes_all_that_the_model_may_write(text):
    parse(text)
```
"""

from __future__ import annotations

from itertools import pairwise

try:
    from hypothesis import reject
    from hypothesis import strategies as st
except ImportError as error:
    raise ImportError('rushlight.testing needs Hypothesis: install "rushlight[testing]"') from error

from . import _checks
from ._grammar import Grammar, _encode
from ._grammar.near_misses import Choose, near_miss

__all__ = ["from_grammar", "near_misses", "tokenizations"]


def from_grammar(grammar: Grammar, *, max_size: int | None = None) -> st.SearchStrategy[str]:
    """Sentences of at most `max_size` characters, which shrink toward the shortest.

    The default is 200, or 200 more than the shortest sentence if that is over 100.
    """
    size = _size(grammar, max_size)

    @st.composite
    def sentences(draw: st.DrawFn) -> str:
        return grammar._core.sample(size, _chooser(draw))

    return sentences()


def near_misses(grammar: Grammar, *, max_size: int | None = None) -> st.SearchStrategy[str]:
    """Texts that don't match, each one edit away from a sentence as `from_grammar` draws it.

    An edit inserts, replaces, deletes, doubles or swaps a character, or cuts the text short.
    """
    size = _size(grammar, max_size)

    @st.composite
    def misses(draw: st.DrawFn) -> str:
        text = near_miss(grammar, size, _chooser(draw))
        return reject() if text is None else text

    return misses()


def tokenizations(text: str | bytes) -> st.SearchStrategy[list[bytes]]:
    """The UTF-8 of `text`, cut anywhere into pieces that aren't empty. It shrinks to one piece."""
    data = _encode(text)

    def cut(places: set[int]) -> list[bytes]:
        return [data[start:end] for start, end in pairwise([0, *sorted(places), len(data)])]

    if len(data) < 2:
        return st.builds(lambda: [data] if data else [])
    few = st.sets(st.integers(1, len(data) - 1))
    # The bits of a number reach fine cuts, which a set of places seldom does.
    many = st.integers(0, 2**64 - 1).map(
        lambda bits: {place for place in range(1, len(data)) if not bits >> place % 64 & 1}
    )
    return (few | many).map(cut)


def _size(grammar: Grammar, max_size: int | None) -> int:
    size = _checks.instance("grammar", grammar, Grammar)._max_size(max_size)
    # A grammar that has no such sentence fails here, and not in the middle of a test.
    grammar._core.sample(size, lambda _: 0)
    return size


def _chooser(draw: st.DrawFn) -> Choose:
    return lambda options: draw(st.integers(0, options - 1))
