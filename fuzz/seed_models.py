"""Writes minute models and snapshots into a folder, for the fuzzer to start from."""

import logging
import struct
import sys
from itertools import islice
from pathlib import Path

import tiny
from families import VARIANTS, Family
from llama2c import write_checkpoint, write_tokenizer
from rushlight import Model, convert

SIZES = {"hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 2, "head_dim": 2}
SIZES |= {"num_key_value_heads": 1, "num_hidden_layers": 1, "max_position_embeddings": 8}
LATENT = {"kv_lora_rank": 2, "q_lora_rank": 2, "qk_nope_head_dim": 2, "qk_rope_head_dim": 2}
EXPERTS = {"v_head_dim": 2, "moe_intermediate_size": 2, "n_routed_experts": 8}
FAMILIES = {
    "qwen2": {},
    "qwen3-moe": {"moe_intermediate_size": 2},
    "gemma3": {},
    "phi3-long": {"rope_scaling": {"type": "su", "long_factor": [2], "short_factor": [1]}},
    "deepseek-v3": LATENT | EXPERTS | {"first_k_dense_replace": 0},
}


def main(corpus):
    for target in ("gguf", "llama2c", "snapshot"):
        (corpus / target).mkdir(parents=True, exist_ok=True)
    # With few tokens, more of the mutations meet the settings.
    pieces = tiny.Vocabulary(["<unk>", "<s>", "</s>", "<0x41>", "▁", "r", "▁r"], [], True, "")
    letters = tiny.Vocabulary(
        ["<|a|>", "<|b|>", "<|end|>", "t", "h", "th"], [("t", "h")], False, ""
    )
    tiny.Tiny(SIZES, pieces).write_gguf(corpus / "gguf/llama")
    for name, changes in FAMILIES.items():
        folder = Family(VARIANTS[name][0] | SIZES | changes, letters).write_folder(
            corpus / "folder"
        )
        convert(folder, corpus / "gguf" / name)

    tokenizer = write_tokenizer(pieces, corpus / "tokenizer").read_bytes()
    for version in range(3):
        source = tiny.Tiny(SIZES | {"tie_word_embeddings": version != 1}, pieces)
        path = write_checkpoint(source, corpus / f"llama2c/{version}", version, group=2)
        path.write_bytes(struct.pack("<H", len(tokenizer)) + tokenizer + path.read_bytes())

    with Model.load(tiny.Tiny(SIZES).write_gguf(corpus / "model.gguf"), context_length=40) as model:
        model.prefill(tiny.TOKENS[:35]).save(corpus / "snapshot/prompt")
        stream = model.stream([1], overflow="shift", ignore_eos=True, seed=0)
        list(islice(stream, 50))
        stream.snapshot().save(corpus / "snapshot/stream")


if __name__ == "__main__":
    logging.disable()
    main(Path(sys.argv[1]))
