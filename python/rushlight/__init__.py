"""Open language models inside an async Python service."""

from . import _pickles
from ._chat.tools import ToolChoice
from ._core import VERSION as _VERSION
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
from ._generate.classify import Classification, ClassifyOptions
from ._generate.embedding import EmbedOptions
from ._generate.many import ManyOptions
from ._generate.options import GenerateOptions, PrefillOptions, ResumeOptions
from ._generate.perplexity import PerplexityOptions
from ._generate.reranking import Ranked, RerankOptions
from ._generate.stream import AsyncStream, Stream
from ._grammar import Grammar
from ._grammar.vocabulary import Matcher, Vocabulary
from ._load.convert import ConvertOptions, aconvert, convert
from ._load.loader import LoadOptions
from ._load.tokenizer import Prompt, Tokenizer
from ._model import AsyncModel, Model
from ._results import (
    CacheGroup,
    Chunk,
    Divergence,
    GenerationTimeoutError,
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
from ._types import Device, Message, Quantization, Role, Tool

__version__ = _VERSION
_pickles.alias_modules()

__all__ = [
    "AsyncModel",
    "AsyncStream",
    "CacheGroup",
    "Chunk",
    "Classification",
    "ClassifyOptions",
    "ContextLengthError",
    "ConvertOptions",
    "Device",
    "DeviceError",
    "Divergence",
    "EmbedOptions",
    "GenerateOptions",
    "GenerationTimeoutError",
    "Grammar",
    "GrammarError",
    "LoadOptions",
    "Logprob",
    "ManyOptions",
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
    "Quantization",
    "Ranked",
    "Reply",
    "RerankOptions",
    "ResumeOptions",
    "Role",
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
