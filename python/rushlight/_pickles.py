"""Keeps importable the module paths that stored pickles name.

A pickle names each class and function by its module. So `_errors`, `_grammar`, `_model`,
`_results`, `_snapshot` and the modules of `server` and `ray` keep their paths, and any other module
that a pickle can name has an alias here.
"""

import sys

from ._generate import embedding, generation, options, perplexity, stream
from ._grammar import vocabulary
from ._load import convert, loader, tokenizer

_ALIASES = {
    "rushlight._convert": convert,
    "rushlight._embedding": embedding,
    "rushlight._generation": generation,
    "rushlight._loading": loader,
    "rushlight._options": options,
    "rushlight._perplexity": perplexity,
    "rushlight._stream": stream,
    "rushlight._tokenizer": tokenizer,
    "rushlight._vocabulary": vocabulary,
}


def alias_modules() -> None:
    """Registers the aliases. Importing one imports the package first, and then finds it there."""
    sys.modules.update(_ALIASES)
