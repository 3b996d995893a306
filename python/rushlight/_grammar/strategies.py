"""Hypothesis strategies for testing grammars, and the code that reads what they allow.

```python
@given(from_grammar(grammar))
def test_the_parser_takes_all_that_the_model_may_write(text):
    parse(text)
```
"""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from itertools import pairwise
from types import FunctionType

try:
    from hypothesis import reject
    from hypothesis import strategies as st
except ImportError as error:
    raise ImportError('these strategies need Hypothesis: install "rushlight[testing]"') from error

from .. import _checks, _core
from . import Grammar, _encode
from .near_misses import Choose, NearMisses

# Hypothesis records and shrinks what this draws, and unlike `integers` it makes no spans.
_CHOICES: st.SearchStrategy[Choose] = st.randoms(use_true_random=False).map(lambda it: it.randrange)
# Hypothesis rejects an example whose strategies nest 100 deep.
_MAX_DEPTH = 30
# The near misses of one rank that a run of 100 examples can draw, and still have some to spare.
_RANK_OF_ONE_RUN = 70


def from_grammar(grammar: Grammar, *, max_size: int | None = None) -> st.SearchStrategy[str]:
    """Returns a Hypothesis strategy for texts that `grammar` matches. They shrink to the shortest.

    A text has at most `max_size` characters, which is 200 by default. If the shortest matching text
    has over 100, the default is its length plus 200.
    """
    size = _size(grammar, max_size)

    @st.composite
    def sentences(draw: st.DrawFn) -> str:
        # Shrinking needs spans. But Hypothesis follows an example that has them with six variations
        # of it, which leaves few fresh ones. So only a 0 here gives spans: that changes no text,
        # and the shrinker soon tries it.
        depth = _MAX_DEPTH if draw(st.integers(0, 31)) == 0 else 0
        sentence = _core.Sentence(grammar._core, size)
        _draw_span(draw, sentence, draw(_CHOICES), depth)
        return sentence.text()

    return sentences()


def near_misses(grammar: Grammar, *, max_size: int | None = None) -> st.SearchStrategy[str]:
    """Returns a Hypothesis strategy for texts that are one edit away from matching `grammar`.

    The edits come from the grammar: a part that is dropped, doubled or swapped, a count that is one
    past its limit, a character next to a class, or another case. Each is made in the shortest
    matching text that has the part. The edits that faulty parsers accept most often come first, and
    then edits of random matching texts of at most `max_size` characters.
    """
    _size(grammar, max_size)
    misses = NearMisses(grammar, max_size)

    @st.composite
    def texts(draw: st.DrawFn) -> str:
        # Hypothesis never repeats a series of choices. One choice for each text therefore draws
        # without replacement, and the later ranks take over as the earlier ones are used up.
        choose = draw(_CHOICES)
        for rank in misses.ranks:
            if (index := choose(len(rank) + _exits(len(rank)))) < len(rank):
                return rank[index].text
        miss = misses.draw(choose)
        return reject() if miss is None else miss.text

    return texts()


def tokenizations(text: str | bytes) -> st.SearchStrategy[list[bytes]]:
    """Returns a Hypothesis strategy that cuts the UTF-8 of `text` into pieces, at any bytes.

    No piece is empty, and the list shrinks to one piece.
    """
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


def _exits(count: int) -> int:
    """The choices that lead on from a rank of `count` near misses to the next rank.

    A rank that a run can't use up has more of them, so that it leaves the others a share.
    """
    return 1 + max(0, count - _RANK_OF_ONE_RUN) // 4


def _draw_span(draw: st.DrawFn, sentence: _core.Sentence, choose: Choose, depth: int) -> None:
    """Draws `sentence` to the end of the current span, with `depth` levels of nested spans."""
    unfinished = 1
    while unfinished:
        if (label := sentence.advance(choose)) is None:
            unfinished -= 1
        elif depth > 0:
            draw(_span(label)(sentence, choose, depth - 1))
        else:
            unfinished += 1


@lru_cache(maxsize=1024)
def _span(label: int) -> Callable[[_core.Sentence, Choose, int], st.SearchStrategy[None]]:
    """Returns `_draw_span` as a composite strategy that Hypothesis takes for a kind of its own.

    The shrinker puts a span in the place of an outer one of the same kind, which is how a list
    loses its first items and an expression its brackets. A composite's kind comes from its code, so
    each label gets a copy with one more constant.
    """
    code = _draw_span.__code__
    code = code.replace(co_consts=(*code.co_consts, label))
    return st.composite(FunctionType(code, globals()))
