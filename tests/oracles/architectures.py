"""Records transformers' logits for the tiny families, and what llama.cpp's converter makes of them.

Run it with `benches/run`, with the names of the variants to record if not all of them. It also
prints how far Rushlight and llama.cpp are from transformers over all positions, on those files.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import peers

import tiny
from families import EXPECTED, POSITIONS, VARIANTS, checksum, family, kl
from rushlight import Model, ModelLoadError


def divergence(expected, path):
    try:
        with Model.load(path, context_length=512) as model:
            return f"{kl(expected, model.logits(tiny.TOKENS)):.1e}"
    except ModelLoadError as error:
        return f"refused: {error}"


def main():
    logits = dict(np.load(EXPECTED / "architectures.npz"))
    records = json.loads((EXPECTED / "converter.json").read_text())
    print("| variant | KL from safetensors | from GGUF | llama.cpp's |\n| --- | --- | --- | --- |")
    for name in sys.argv[1:] or VARIANTS:
        with tempfile.TemporaryDirectory() as scratch:
            source, path = family(name), Path(scratch, "converted.gguf")
            folder = source.write_folder(Path(scratch, "model"))
            # 300 tokens in one pass choose the same LongRoPE factors as a context of 512 does.
            expected = peers.transformers_logits(peers.load(folder))
            logits[name] = expected[POSITIONS].astype(np.float16)
            if source.lost is not None:
                metadata = peers.convert(source, folder, path)
                records[name] = {"metadata": metadata, "tensors": checksum(path)}
            figures = [divergence(expected, folder), "", ""]
            if source.lost == {}:
                theirs = kl(expected, peers.llama_cpp_logits(path))
                figures[1:] = divergence(expected, path), f"{theirs:.1e}"
            print(f"| {name} | {' | '.join(figures)} |", flush=True)
    kept = {name: logits[name] for name in VARIANTS if name in logits}
    np.savez_compressed(EXPECTED / "architectures.npz", **kept)
    lines = (f"{json.dumps(n)}: {json.dumps(records[n])}" for n in VARIANTS if n in records)
    (EXPECTED / "converter.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
