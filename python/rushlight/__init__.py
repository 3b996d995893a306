"""Open language models inside an async Python service."""

from ._convert import ConvertOptions, aconvert, convert
from ._core import VERSION as _VERSION
from ._embedding import EmbedOptions
from ._errors import (
    ContextLengthError,
    DeviceError,
    GrammarError,
    MismatchError,
    ModelLoadError,
    OutputError,
    OverloadedError,
    RushlightError,
    SnapshotError,
)
from ._grammar import Grammar
from ._loading import LoadOptions
from ._model import AsyncModel, Model
from ._options import GenerateOptions, PrefillOptions, ResumeOptions
from ._perplexity import PerplexityOptions
from ._results import (
    Chunk,
    Divergence,
    Logprob,
    ModelInfo,
    Reply,
    Stats,
    Timings,
    ToolCall,
    ToolCallDelta,
    Usage,
)
from ._snapshot import Snapshot
from ._stream import AsyncStream, Stream
from ._tokenizer import Message, Prompt, Tokenizer
from ._tools.definitions import Tool, ToolChoice
from ._vocabulary import Matcher, Vocabulary

__version__ = _VERSION

__all__ = [
    "AsyncModel",
    "AsyncStream",
    "Chunk",
    "ContextLengthError",
    "ConvertOptions",
    "DeviceError",
    "Divergence",
    "EmbedOptions",
    "GenerateOptions",
    "Grammar",
    "GrammarError",
    "LoadOptions",
    "Logprob",
    "Matcher",
    "Message",
    "MismatchError",
    "Model",
    "ModelInfo",
    "ModelLoadError",
    "OutputError",
    "OverloadedError",
    "PerplexityOptions",
    "PrefillOptions",
    "Prompt",
    "Reply",
    "ResumeOptions",
    "RushlightError",
    "Snapshot",
    "SnapshotError",
    "Stats",
    "Stream",
    "Timings",
    "Tokenizer",
    "Tool",
    "ToolCall",
    "ToolCallDelta",
    "ToolChoice",
    "Usage",
    "Vocabulary",
    "aconvert",
    "convert",
]
