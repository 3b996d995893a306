"""Checks gpt-oss, LFM2 and LFM3 as they are published. Run it with `benches/run`.

It records what llama.cpp's converter makes of experts in MXFP4. With the argument `shapes` it then
compares random models of the published widths, but few layers, experts and tokens, with the peers.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import peers

import gpt_oss
import lfm
import tiny
from changes import as_folder
from families import EXPECTED, POSITIONS, checksum, family, kl
from recorded import LOGITS, bound
from rushlight import Model, convert

GPT_OSS_20B = gpt_oss.yarn(original_max_position_embeddings=4096, truncate=False) | {
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "sliding_window": 128,
    "rope_theta": 150_000,
    "num_local_experts": 2,
    "num_experts_per_tok": 2,
}
LIQUID = {"norm_eps": 1e-5, "rope_theta": 1e6, "num_key_value_heads": 8} | lfm.layers("cfc")
LFM2_350M = LIQUID | {"hidden_size": 1024, "num_attention_heads": 16, "block_ff_dim": 6656}
LFM2_350M |= {"block_multiple_of": 256, "block_ffn_dim_multiplier": 1.0}
LFM2_8B = LIQUID | {"hidden_size": 2048, "num_attention_heads": 32, "intermediate_size": 7168}
LFM2_8B |= {"moe_intermediate_size": 1792, "num_experts": 5, "num_experts_per_tok": 4}
LFM3_1_7B = LIQUID | {"hidden_size": 2048, "num_attention_heads": 16, "intermediate_size": 7680}
LFM3_1_7B |= {"num_key_value_heads": 4, "head_dim": 128, "sliding_window": 256}
LFM3_1_7B |= lfm.layers("cfs") | lfm.ropes(1e6, 1e4)
SHAPES: dict[str, dict[str, Any]] = {
    "gpt-oss-moe": GPT_OSS_20B,
    "lfm2": LFM2_350M,
    "lfm2-moe": LFM2_8B,
    "lfm3": LFM3_1_7B,
}


def logits(path: Path) -> Any:
    with Model.load(path, context_length=512) as model:
        return model.logits(tiny.TOKENS)


def record_mxfp4(scratch: Path) -> None:
    """transformers' own unpacking must give the weights whose logits are recorded."""
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    source = family("gpt-oss-moe")
    for name in (name.removesuffix("_blocks") for name in source.mxfp4 if "_blocks" in name):
        packed = (torch.from_numpy(source.mxfp4[f"{name}_{end}"]) for end in ("blocks", "scales"))
        unpacked = convert_moe_packed_tensors(*packed, dtype=torch.float32).numpy()
        assert np.array_equal(unpacked, source.weights[name]), name
    folder = as_folder(gpt_oss.publish)(source, scratch / "mxfp4")
    peers.convert(source, folder, path := scratch / "mxfp4.gguf")
    record = {"gpt-oss in MXFP4": checksum(path)}
    (EXPECTED / "published.json").write_text(json.dumps(record) + "\n")
    assert np.array_equal(logits(path), logits(folder))
    assert kl(LOGITS["gpt-oss-moe"], logits(path)[POSITIONS]) < 5 * bound("gpt-oss-moe")


def compare(name: str, scratch: Path) -> list[float]:
    """gpt-oss is compared in MXFP4 too. llama.cpp always truncates YaRN's range."""
    source = family(name, **SHAPES[name])
    folder = source.write_folder(scratch / "model")
    expected = peers.transformers_logits(peers.load(folder))
    figures = [kl(expected, logits(folder))]
    if isinstance(source, gpt_oss.GptOss):
        gpt_oss.publish(source)
        source.write_folder(folder)
    peers.convert(source, folder, theirs := scratch / "theirs.gguf")
    figures += [kl(expected, logits(theirs)), kl(expected, peers.llama_cpp_logits(theirs))]
    convert(folder, ours := scratch / "ours.gguf", quantize="f32")
    assert checksum(ours) == checksum(theirs)
    return figures


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        record_mxfp4(Path(scratch))
    if sys.argv[1:] != ["shapes"]:
        return
    print(f"Over {len(tiny.TOKENS)} positions:\n")
    print("| shape | KL from safetensors | from GGUF | llama.cpp's |\n| --- | --- | --- | --- |")
    for name in SHAPES:
        with tempfile.TemporaryDirectory() as scratch:
            figures = compare(name, Path(scratch))
        print(f"| {name} | {' | '.join(f'{it:.1e}' for it in figures)} |", flush=True)


if __name__ == "__main__":
    main()
