"""Writes a tiny model as llama2.c does."""

import struct

import numpy as np

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
FFN = ["gate_proj", "down_proj", "up_proj"]


def write_checkpoint(source, path, version=0, group=32):
    c, shared = source.config, source.config["tie_word_embeddings"]

    def tensors(*kinds):
        found = [(k, w) for kind in kinds for k, w in source.weights.items() if f"{kind}.w" in k]
        return [source.paired(w) if "q_proj" in k or "k_proj" in k else w for k, w in found]

    def encode(values):
        if version < 2 or values.ndim == 1:
            return values.tobytes()
        groups = values.reshape(-1, group)
        scales = np.abs(groups).max(1, keepdims=True) / 127
        return np.int8(np.round(groups / scales)).tobytes() + scales.tobytes()

    sizes = [c[key] for key in ("hidden_size", "intermediate_size", "num_hidden_layers")]
    sizes += [c["num_attention_heads"], c["num_key_value_heads"]]
    sizes += [c["vocab_size"] * (1 if shared or version else -1), c["max_position_embeddings"]]
    header, norms = (
        struct.pack("<7i", *sizes),
        ["input_layernorm", "attention_layernorm", "model.norm"],
    )
    if version:
        header = struct.pack("<Ii", 0x616B3432, version) + header + struct.pack("<?", shared)
        header = (header + struct.pack("<i", group) * (version == 2)).ljust(256, b"\0")
        body = tensors(*norms, "embed_tokens", *ATTENTION, *FFN, "lm_head")
    else:
        turns = np.ones(c["max_position_embeddings"] * source.head_size, np.float32)
        body = tensors("embed_tokens", norms[0], *ATTENTION, norms[1], *FFN, norms[2])
        body += [turns, *tensors("lm_head")]
    path.write_bytes(header + b"".join(map(encode, body)))
    return path


def write_tokenizer(vocabulary, path, old=False):
    """An `old` file has characters for the tokens of single bytes."""
    texts = [token.replace("▁", " ") for token in vocabulary.tokens]
    texts[1:3] = "\n<s>\n", "\n</s>\n"
    if old:
        texts[3:259] = map(chr, range(256))
    entries = (struct.pack("<fI", -n, len(t.encode())) + t.encode() for n, t in enumerate(texts))
    path.write_bytes(struct.pack("<I", 6) + b"".join(entries))
    return path
