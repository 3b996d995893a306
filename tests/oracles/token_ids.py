"""Checks Qwen3.5's and Gemma 4's tokenizers. Run it with `benches/run`.

It records transformers' and llama.cpp's ids for the tiny vocabularies. Then it compares Rushlight
with both on the real vocabularies and chat templates in llama.cpp's source, which are too large
to commit.
"""

import json
import tempfile
import unicodedata
from pathlib import Path

import peers
from llama_cpp import Llama
from transformers import AutoTokenizer, GemmaTokenizer, Qwen3_5Tokenizer

import samples
from families import EXPECTED
from rushlight import Tokenizer
from vocabularies import CONTROL, KINDS, TEXTS, USER_DEFINED

MODELS = peers.LLAMA_CPP / "models"
REAL = {
    "qwen35": ("qwen35", "Qwen3.5-4B", Qwen3_5Tokenizer),
    "gemma4": ("gemma-4", "google-gemma-4-31B-it", GemmaTokenizer),
}
# What Qwen3.5's template uses and llama.cpp's test vocabulary lacks.
TAGS = [f"<{end}{tag}>" for tag in ("tool_call", "tool_response", "think") for end in ("", "/")]
RUNS = [f"a{blank * length}b" for blank in "\n \t" for length in range(1, 70)]

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "weather", "description": "Is it <dry>?", "parameters": CITY},
    }
]
CALL = {"name": "weather", "arguments": {"city": "Zürich"}}
ROUND_TRIP = [
    {"role": "user", "content": "Will it rain?"},
    {
        "role": "assistant",
        "content": "",
        "reasoning_content": "I should look.",
        "tool_calls": [{"id": "call_1", "type": "function", "function": CALL}],
    },
    {"role": "tool", "tool_call_id": "call_1", "content": "Dry, 21 °C"},
]
ANSWER = {"role": "assistant", "content": "No.", "reasoning_content": "It says dry."}
# Messages, tools and the template's own arguments.
CHATS = [
    *((chat, None, {}) for chat in samples.CHATS),
    *((samples.CHATS[1], None, {"enable_thinking": thinks}) for thinks in (True, False)),
    ([ROUND_TRIP[0], ANSWER, {"role": "user", "content": "Thanks"}], None, {}),
    (ROUND_TRIP[:1], TOOLS, {}),
    (ROUND_TRIP, TOOLS, {}),
    ([*ROUND_TRIP, ANSWER, {"role": "user", "content": "Thanks"}], TOOLS, {}),
]


def llama_cpp_ids(path, texts):
    peer = Llama(str(path), vocab_only=True, verbose=False)
    return [peer.tokenize(text.encode(), add_bos=False, special=True) for text in texts]


def transformers_ids(tokenizer, texts):
    return [tokenizer.encode(text, add_special_tokens=False) for text in texts]


def chat_ids(tokenizer, chat, **options):
    return tokenizer.apply_chat_template(
        chat, add_generation_prompt=True, return_dict=False, **options
    )


def check_files(kind, tokenizer, folder, ours):
    """That tokenizer.json is as transformers writes it, and the GGUF as the converter does."""
    written = json.loads(tokenizer.backend_tokenizer.to_str())
    for step in ("normalizer", "pre_tokenizer", "decoder"):
        assert kind.steps[step] == written[step], (step, written[step])
    assert kind.steps["model"].items() <= written["model"].items()

    job = peers.converter(kind.model, folder, theirs := folder / "theirs.gguf")
    # The converter knows a pre-tokenizer by the ids that the real vocabulary gives a text.
    job.get_vocab_base_pre = lambda _: "qwen35"
    job.write_vocab()
    expected, found = (peers.metadata(path, "tokenizer.") for path in (theirs, ours))
    assert found == expected, {
        key for key in found | expected if found.get(key) != expected.get(key)
    }


def record(kind, scratch):
    folder, file = kind.write_folder(scratch / "model"), kind.write_gguf(scratch / "model.gguf")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    check_files(kind, tokenizer, folder, file)
    return {
        "transformers": transformers_ids(tokenizer, kind.texts),
        "llama.cpp": llama_cpp_ids(file, kind.texts),
        "chats": [chat_ids(tokenizer, chat) for chat in samples.CHATS],
    }


def with_template(name, vocabulary, template, path):
    """Writes a real vocabulary with a real template, and returns its metadata."""
    metadata = peers.metadata(vocabulary, "tokenizer.ggml.")
    tokens, kinds = metadata["tokenizer.ggml.tokens"], metadata["tokenizer.ggml.token_type"]
    padding = [index for index, token in enumerate(tokens) if token.startswith("[PAD")]
    for index, tag in zip(padding, TAGS, strict=False):
        tokens[index], kinds[index] = tag, USER_DEFINED
    metadata["tokenizer.chat_template"] = template.read_text(encoding="utf-8")
    if name == "qwen35":
        # The converter writes this, but the test vocabulary and its ids go without it.
        metadata["tokenizer.ggml.normalizer.nfc"] = True
    peers.write_metadata(path, name, metadata)
    return {key.rpartition(".")[2]: value for key, value in metadata.items()}


def in_transformers(tokenizer_class, metadata):
    tokens, kinds = metadata["tokens"], metadata["token_type"]
    tokenizer = tokenizer_class(
        vocab={token: index for index, token in enumerate(tokens)},
        merges=[tuple(merge.split(" ")) for merge in metadata["merges"]],
        chat_template=metadata["chat_template"],
    )
    added = [t for t, kind in zip(tokens, kinds, strict=True) if kind in (CONTROL, USER_DEFINED)]
    tokenizer.add_tokens(added, special_tokens=True)
    return tokenizer


def published_cases(vocabulary):
    """The texts that come with one of llama.cpp's vocabularies, and the ids that it expects."""
    texts = Path(f"{vocabulary}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    lines = Path(f"{vocabulary}.out").read_text().splitlines()
    return texts[: len(lines)], [list(map(int, line.split())) for line in lines]


def compare_real(name, scratch):
    stem, template, tokenizer_class = REAL[name]
    vocabulary, path = MODELS / f"ggml-vocab-{stem}.gguf", scratch / "real.gguf"
    metadata = with_template(name, vocabulary, MODELS / f"templates/{template}.jinja", path)
    theirs = in_transformers(tokenizer_class, metadata)
    inputs, published = published_cases(vocabulary)
    texts = [*inputs, *TEXTS, *RUNS]
    expected, unnormalized = transformers_ids(theirs, texts), llama_cpp_ids(vocabulary, texts)
    assert unnormalized[: len(inputs)] == published
    for text, ids, other in zip(texts, expected, unnormalized, strict=True):
        assert ids == other or not unicodedata.is_normalized("NFC", text), (name, text)
    chats = [chat_ids(theirs, chat, tools=tools, **arguments) for chat, tools, arguments in CHATS]

    as_published, ours = Tokenizer.load(vocabulary), Tokenizer.load(path)
    for text, ids, other in zip(texts, expected, unnormalized, strict=True):
        assert as_published.encode(text) == other, (name, text)
        assert ours.encode(text) == ids, (name, text)
        assert ours.decode(ids) == theirs.decode(ids), (name, text)
    agreed = 0
    for (chat, tools, arguments), ids in zip(CHATS, chats, strict=True):
        found = ours.encode_chat(chat, tools=tools, template_args=arguments)
        # Where Rushlight doesn't know a template's format of calls, it prompts for one of its own.
        assert found == ids or tools, (name, ours.decode(found), theirs.decode(ids))
        agreed += found == ids
    print(f"{name}: Rushlight agrees on {len(texts)} texts, and {agreed} of {len(CHATS)} chats")


def main():
    with tempfile.TemporaryDirectory() as folder:
        records = {name: record(make(), Path(folder, name)) for name, make in KINDS.items()}
        compact = {"separators": (",", ":")}
        lines = (f"{json.dumps(name)}: {json.dumps(it, **compact)}" for name, it in records.items())
        (EXPECTED / "vocabularies.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
        for name in REAL:
            compare_real(name, Path(folder, name))


if __name__ == "__main__":
    main()
