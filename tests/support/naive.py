"""Random grammars as trees, their GBNF, and an independent Earley recognizer."""

from hypothesis import strategies as st

# Characters of each length in UTF-8, with some that share their first bytes.
ALPHABET = 'abcde"\néè€🦀🦋'
RULES = ["root", "one", "two"]

_leaves = (
    st.tuples(st.just("text"), st.text(ALPHABET, max_size=3))
    | st.tuples(st.just("class"), st.sets(st.sampled_from(ALPHABET), min_size=1).map(sorted))
    | st.tuples(st.just("call"), st.sampled_from(RULES))
)
_counts = st.sampled_from([(0, None), (1, None), (0, 1), (2, None), (0, 3), (2, 2), (1, 9)])
_trees = st.recursive(
    _leaves,
    lambda trees: (
        st.tuples(st.sampled_from(["seq", "alt"]), st.lists(trees, min_size=2, max_size=3))
        | st.tuples(st.just("repeat"), st.tuples(trees, _counts))
    ),
    max_leaves=7,
)
grammars = st.fixed_dictionaries(dict.fromkeys(RULES, _trees))


def gbnf(grammar):
    def spell(characters):
        return "".join(f"\\x{ord(c):02x}" if c in '"\n' else c for c in characters)

    def write(tree):
        match tree:
            case "text", text:
                return f'"{spell(text)}"'
            case "class", characters:
                return f"[{spell(characters)}]"
            case "call", name:
                return name
            case "repeat", (body, (low, high)):
                return f"{write(body)}{{{low},{high or ''}}}"
            case kind, parts:
                return "(" + (" " if kind == "seq" else " | ").join(map(write, parts)) + ")"

    return "".join(f"{name} ::= {write(tree)}\n" for name, tree in grammar.items())


class Recognizer:
    """A chart is a tuple of columns, each a set of (rule, right side, dot, origin)."""

    def __init__(self, grammar):
        self._rules = {}
        for name, tree in grammar.items():
            self._rules[name] = [(self._add(tree),)]
        finishing = self._closure(lambda symbol: isinstance(symbol, int))
        self._rules = {
            name: [side for side in sides if all(s in finishing or type(s) is int for s in side)]
            for name, sides in self._rules.items()
        }
        self._nullable = self._closure(lambda symbol: False)
        self.has_sentence = "root" in finishing
        self.start = self._extend((), {("start", ("root",), 0, 0)})

    def _add(self, tree):
        name = f"#{len(self._rules)}"
        self._rules[name] = sides = []
        match tree:
            case "text", text:
                sides.append(tuple(text.encode()))
            case "class", characters:
                sides.extend(tuple(character.encode()) for character in characters)
            case "call", rule:
                sides.append((rule,))
            case "seq", parts:
                sides.append(tuple(map(self._add, parts)))
            case "alt", parts:
                sides.extend((self._add(part),) for part in parts)
            case "repeat", (body, (low, high)):
                one = (self._add(body),)
                sides.extend(one * count for count in range(low, (high or low) + 1))
                sides.extend([(name, *one)] if high is None else [])
        return name

    def _closure(self, given):
        """The rules that have a side of nothing but such rules and `given` symbols."""
        found = set()
        while True:
            more = {
                name
                for name, sides in self._rules.items()
                if any(all(s in found or given(s) for s in side) for side in sides)
            }
            if more == found:
                return found
            found = more

    def _extend(self, chart, items):
        here, todo = len(chart), list(items)
        while todo:
            name, side, dot, origin = todo.pop()
            if dot == len(side):
                waiting = chart[origin] if origin < here else ()
                new = {(n, s, d + 1, o) for n, s, d, o in waiting if s[d : d + 1] == (name,)}
            else:
                new = {(side[dot], s, 0, here) for s in self._rules.get(side[dot], ())}
                new |= {(name, side, dot + 1, origin)} if side[dot] in self._nullable else set()
            todo.extend(new - items)
            items |= new
        return (*chart, items)

    def read(self, chart, data):
        """The chart after `data`, or `None` if no sentence starts so."""
        for byte in data:
            items = {(n, s, d + 1, o) for n, s, d, o in chart[-1] if s[d : d + 1] == (byte,)}
            if not items:
                return None
            chart = self._extend(chart, items)
        return chart

    def is_complete(self, chart):
        return ("start", ("root",), 1, 0) in chart[-1]

    def matches(self, text):
        chart = self.read(self.start, text.encode())
        return chart is not None and self.is_complete(chart)
