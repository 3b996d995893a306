"""The flags and the output that several commands share. llama.cpp's spellings work too."""

import argparse
import math
import os
import re
import sys
from collections.abc import Callable, Iterable
from decimal import Decimal
from pathlib import Path
from typing import Any, get_args

from .. import (
    GenerateOptions,
    Grammar,
    GrammarError,
    LoadOptions,
    Message,
    Model,
    Prompt,
    Reply,
    _core,
)
from .._files import decode_text, read_text
from .._load.topology import Numa
from .logs import add_logging

RECIPES = "q8_0, q6_k, q5_k_m, q5_0, q4_k_m, q4_0, f16 or f32"
TOKENIZER = "a tokenizer.bin, a tokenizer.json or another model, to use instead of its own"
_LIMITS = "-1 shifts the context and never stops for it; -2, the default, stops when it is full"
_KEEP = "the first tokens, which a shift never drops: 4 by default, and -1 for the whole prompt"
_SIZE = re.compile(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def add_source(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", help="a GGUF or llama2.c file, a safetensors folder, a hub id or hub/id:Q4_K_M"
    )
    parser.add_argument("--revision", help="of a hub repository")


def add_loading(parser: argparse.ArgumentParser, threads: Callable[[str], object] = int) -> None:
    add_source(parser)
    add = parser.add_argument_group("loading").add_argument
    add("-q", "--quantize", metavar="KIND", help=RECIPES)
    add("--lora", action="append", metavar="SOURCE", help="an adapter: PEFT, GGUF or a hub id")
    add("--lora-scaled", action="append", type=scaled, metavar="SOURCE:X", help="with its scale")
    add("--lora-scale", type=float, metavar="X", help="multiplies every adapter's")
    add("--tokenizer", metavar="SOURCE", help=TOKENIZER)
    add("--rope-freq-base", type=float, metavar="X", help="instead of the model's")
    add("--rope-freq-scale", type=float, metavar="X", help="multiplies positions")
    add("--rope-scale", dest="rope_freq_scale", type=inverse, metavar="X", help="divides them")
    add("-c", "--context-length", "--ctx-size", type=int, metavar="N", help="0 is the default")
    add("-dev", "--device", metavar="NAME", help="cpu, cuda[:N], metal, auto or candle-cpu")
    add("-t", "--threads", type=threads, metavar="N", help="by default, the physical cores")
    add("--numa", choices=get_args(Numa), help="keep threads and weights on NUMA nodes")
    add("-b", "--batch-tokens", "--batch-size", type=int, metavar="N", help="in a forward pass")
    add("--mmap", action=argparse.BooleanOptionalAction, help="run from mapped files, shared")
    add("--mlock", action="store_true", help="lock the weights in memory")
    add(
        "-ctk", "--kv-type", "--cache-type-k", metavar="KIND", help="f16, or q8_0 for half the size"
    )
    add("--kv-memory", type=size, metavar="SIZE", help="for the KV cache, such as 1GB or 512MiB")
    add("--drafting", action=argparse.BooleanOptionalAction, help="check likely tokens together")
    add("-md", "--draft-model", "--model-draft", metavar="SOURCE", help="proposes such tokens")
    add("--kernels", metavar="NAME", help="one that `doctor` lists; by default the fastest")
    add_logging(parser)


def add_generation(parser: argparse.ArgumentParser, guided: str) -> None:
    add = parser.add_argument_group("generation").add_argument
    add("-sys", "--system", "--system-prompt", metavar="TEXT", help="a system message")
    add("--chat-template-file", metavar="FILE", help="a Jinja template to use instead")
    add("-n", "--max-tokens", "--n-predict", type=int, metavar="N", help=_LIMITS)
    add("--overflow", choices=["stop", "shift"], help="what a full context does; stop by default")
    add("--keep", "--keep-tokens", dest="keep_tokens", type=int, metavar="N", help=_KEEP)
    add("--temperature", "--temp", type=float, metavar="X", help="0 is greedy")
    add("--top-k", type=int, metavar="N")
    add("--top-p", type=float, metavar="X")
    add("--min-p", type=float, metavar="X")
    add("--typical-p", "--typical", type=float, metavar="X")
    add("--mirostat", type=int, choices=[0, 1, 2], help="in place of the last four")
    add("--mirostat-tau", "--mirostat-ent", type=float, metavar="X", help="the surprise to aim at")
    add("--mirostat-eta", "--mirostat-lr", type=float, metavar="X", help="how fast it steers")
    add("--repeat-penalty", type=float, metavar="X")
    add("--repeat-last-n", type=int, metavar="N")
    add("--presence-penalty", type=float, metavar="X")
    add("--frequency-penalty", type=float, metavar="X")
    add("-l", "--logit-bias", type=bias, action="append", metavar="ID+X", help="as 15+1 or 2-inf")
    add("-s", "--seed", type=int, metavar="N", help="by default, or for -1, a random one")
    add("-r", "--stop", "--reverse-prompt", action="append", metavar="TEXT", help="end before it")
    add("--ignore-eos", action="store_true", help="go on past the end token")
    add("--truncation", choices=["auto", "disabled"], help="auto drops old turns that don't fit")
    add("--close-at-limit", action="store_true", help="finish a constrained answer within -n")
    add("--reasoning-budget", type=int, metavar="N", help="most tokens of reasoning; -1 for any")
    guidance = parser.add_argument_group("guidance", f"The negative prompt stands in for {guided}.")
    guidance.add_argument(
        "--guidance-scale", "--cfg-scale", type=float, metavar="X", help="1 is off"
    )
    add = guidance.add_mutually_exclusive_group().add_argument
    add("--negative-prompt", "--cfg-negative-prompt", metavar="TEXT")
    add("--negative-prompt-file", "--cfg-negative-prompt-file", metavar="FILE")
    constraint = parser.add_argument_group("constraint")
    add = constraint.add_mutually_exclusive_group().add_argument
    add(
        "--grammar",
        dest="gbnf",
        metavar="GRAMMAR",
        help="GBNF, a file, or a shipped grammar's name",
    )
    add("--grammar-file", metavar="FILE")
    add(
        "-j",
        "--json-schema",
        metavar="JSON",
        help="keep the answer within this schema, or a file of one",
    )
    add("-jf", "--json-schema-file", metavar="FILE")
    add("--regex", metavar="PATTERN", help="or within this regular expression")
    constraint.add_argument("--describe-format", action="store_true", help="tell the model of it")
    constraint.add_argument(
        "--property-order",
        metavar="NAMES",
        help="the schema's properties that come first, with commas between, or `any` for any order",
    )


def bias(text: str) -> tuple[int, float]:
    amount = text.lstrip("0123456789")
    return int(text.removesuffix(amount)), float(amount)


def scaled(text: str) -> tuple[str, float]:
    source, _, scale = text.rpartition(":")
    return source, float(scale)


def inverse(text: str) -> float:
    return 1 / (float(text) or math.nan)


def size(text: str) -> int:
    """Reads a count of bytes. `GB` and `G` are powers of 1,000, and `GiB` and `Gi` of 1,024."""
    if not (found := _SIZE.fullmatch(text)) or ("." in text and not found[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size, such as 4096, 1.5GB or 512MiB")
    power = " kmgt".index((found[2] or " ").lower())
    return int(Decimal(found[1]) * (1024 if found[3] else 1000) ** power)


def _given(args: argparse.Namespace, names: Iterable[str]) -> Any:
    return {name: value for name in names if (value := getattr(args, name, None)) is not None}


def load_options(args: argparse.Namespace) -> LoadOptions:
    options: LoadOptions = _given(args, LoadOptions.__annotations__)
    options["context_length"] = args.context_length or None
    options["lora"] = [*(args.lora or ()), *(args.lora_scaled or ())] or None
    if file := getattr(args, "chat_template_file", None):
        options["chat_template"] = read_text(file)
    return options


def read_input(file: str | None) -> str:
    return decode_text(sys.stdin.buffer.read(), "stdin") if file is None else read_text(file)


def read_nonempty(file: str | None) -> str:
    """Like `read_input`, but input with no text is an error: it is usually a pipeline's failure."""
    if not (text := read_input(file)).strip():
        raise ValueError(f"{'stdin' if file is None else file} is empty")
    return text


def opening(args: argparse.Namespace) -> list[Message]:
    """Returns the messages that a conversation starts with: the system message, if any."""
    return [] if args.system is None else [{"role": "system", "content": args.system}]


def generate_options(args: argparse.Namespace) -> GenerateOptions:
    options: GenerateOptions = _given(args, GenerateOptions.__annotations__)
    options["logit_bias"] = dict(args.logit_bias or ())
    options["max_tokens"] = None if args.max_tokens in (-1, -2) else args.max_tokens
    options["overflow"] = args.overflow or ("shift" if args.max_tokens == -1 else "stop")
    options["seed"] = None if args.seed == -1 else args.seed
    options["reasoning_budget"] = None if args.reasoning_budget == -1 else args.reasoning_budget
    options["grammar"] = _grammar(args)
    if args.negative_prompt_file is not None:
        options["negative_prompt"] = read_text(args.negative_prompt_file).removesuffix("\n")
    return options


def named_grammar(name: str) -> Grammar:
    """Returns the grammar in a file, or else the shipped one of this name."""
    if os.path.exists(name) and not Path(name).is_dir():  # noqa: PTH110 (`Path.exists` can raise)
        return Grammar.from_file(name)
    if name in (shipped := _core.builtin_grammars()):
        return Grammar.builtin(name)
    raise ValueError(f"{name} is no file, and none of the shipped grammars: {', '.join(shipped)}")


def _grammar(args: argparse.Namespace) -> Grammar | None:
    schema = args.json_schema if args.json_schema_file is None else args.json_schema_file
    if args.property_order is not None and schema is None:
        raise ValueError("--property-order needs --json-schema")
    if args.gbnf is not None:
        # Text with a `=` that names no file is a grammar, if perhaps a wrong one.
        is_text = "=" in args.gbnf and not os.path.exists(args.gbnf)  # noqa: PTH110 (as above)
        return Grammar.gbnf(args.gbnf) if is_text else named_grammar(args.gbnf)
    if args.grammar_file is not None:
        return named_grammar(args.grammar_file)
    if args.regex is not None:
        return Grammar.regex(args.regex)
    if schema is None:
        return None
    names = args.property_order or ""
    order = "any" if names == "any" else [name.strip() for name in names.split(",") if name]
    is_text = args.json_schema is not None and (schema.lstrip()[:1] == "{" or schema == "true")
    try:
        return Grammar.json_schema(schema if is_text else read_text(schema), property_order=order)
    except GrammarError as error:
        raise error if is_text else ValueError(f"{schema}: {error}") from None


def answer(model: Model, prompt: Prompt, options: GenerateOptions) -> Reply:
    """Streams a generation to stdout, and any thinking before it to stderr."""
    used, context = len(model.tokenize(prompt)), model.info.context_length
    if options.get("keep_tokens") == -1:
        options = {**options, "keep_tokens": used}
    with model.stream(prompt, **options) as stream:
        for chunk in stream:
            # Said as it happens, because a run that shifts its context may never end.
            if used <= context + 1 < (used := used + len(chunk.tokens)):
                note(f"the context of {context} is full; from here on older tokens are dropped")
            print(chunk.reasoning, end="", file=sys.stderr, flush=True)
            print(chunk.text, end="", flush=True)
        reply = stream.result()
    print(flush=True)
    if reply.finish_reason == "length" and reply.complete and options.get("close_at_limit"):
        note("the answer was steered to its end within the limit")
    elif reply.finish_reason == "length" and len(reply.tokens) != options["max_tokens"]:
        note(f"stopped because the context of {context} tokens is full; -n -1 goes on")
    elif reply.finish_reason == "length" and not options.get("grammar"):
        note(f"stopped at the limit of {len(reply.tokens)} tokens that -n sets")
    return reply


def why_cut(reply: Reply, options: GenerateOptions) -> str | None:
    """Says so if an answer ended before it was a whole sentence of its grammar or schema."""
    if reply.complete or options.get("grammar") is None:
        return None
    if reply.finish_reason != "length":
        cause, fix = "a stop string", "leave out --stop"
    elif len(reply.tokens) == options["max_tokens"]:
        cause, fix = f"the limit of {len(reply.tokens)} tokens", "raise -n, or add --close-at-limit"
    else:
        cause, fix = "a full context", "raise -c, or add --close-at-limit"
    return f"the output was cut by {cause}, so it doesn't match the constraint; {fix}"


def note(text: str) -> None:
    print(f"[{text}]", file=sys.stderr)
