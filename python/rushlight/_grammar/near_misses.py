"""Small edits that take a sentence just outside its grammar."""

from collections.abc import Callable, Iterator

from . import Grammar

Choose = Callable[[int], int]
"""A source of choices: given n, it returns a number below n. Smaller ones give simpler texts."""

# Characters that grammars tend to treat specially, and one of each length in UTF-8.
_CHARACTERS = "0a A\"',:.-+\\/{}[]()\n\t\0\x7fé€🦀"

_POSITIONS_TRIED = 64


def near_miss(grammar: Grammar, max_size: int, choose: Choose) -> str | None:
    """Samples a sentence, and returns a text one edit away that doesn't match, if there is one."""
    sentence = grammar._core.sample(max_size, choose)
    places = len(sentence) + 1
    start = choose(places)
    for step in range(min(places, _POSITIONS_TRIED)):
        edits = _edits(sentence, (start + step) % places)
        first = choose(len(edits)) if step == 0 else 0
        for group in edits[first:] + edits[:first]:
            turn = choose(len(group)) if step == 0 and group is edits[first] else 0
            for text in group[turn:] + group[:turn]:
                if not grammar.matches(text):
                    return text
    return None


def _edits(text: str, at: int) -> list[list[str]]:
    """Returns the texts one edit away at `at`: rearrangements, insertions and replacements."""
    before, here, after = text[:at], text[at : at + 1], text[at + 1 :]
    characters = [*_neighbours(here), *_CHARACTERS]
    return [
        [before + after, before, before + here * 2 + after, before + after[:1] + here + after[1:]],
        [before + character + here + after for character in characters],
        [before + character + after for character in characters],
    ]


def _neighbours(character: str) -> Iterator[str]:
    """Yields the code points next to `character`, which fall outside a range that it ends."""
    for code in (ord(character) + 1, ord(character) - 1) if character else ():
        if 0 <= code < 0xD800 or 0xE000 <= code <= 0x10FFFF:
            yield chr(code)
