"""Records transformers' logits for families.py, and what llama.cpp's converter makes of them.

Run it with `benches/run`. It also prints Rushlight's KL over all positions, on those files.
"""

import json
import logging
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM

# The converter needs the `gguf` package that lies beside it.
sys.path.insert(0, os.environ["RUSHLIGHT_PEERS"] + "/source/vendor/llama.cpp")
sys.path.insert(0, sys.path[0] + "/gguf-py")

import gguf
from conversion import get_model_class

import tiny
from families import EXPECTED, POSITIONS, VARIANTS, checksum, family, kl
from rushlight import Model


def convert(source, folder, path):
    """The converter's own work, but for the tokenizer, which it knows only real ones of."""
    converter = get_model_class(source.config["architectures"][0])(
        folder, gguf.LlamaFileType.ALL_F32, path
    )
    tokenizer = {k: v for k, v in source._metadata().items() if k.startswith("tokenizer.")}
    converter.set_vocab = lambda: tiny.add_metadata(converter.gguf_writer, tokenizer)
    converter.write()
    fields = gguf.GGUFReader(path).fields.items()
    return {
        key: field.contents() for key, field in fields if key.startswith(f"{source.architecture}.")
    }


def main():
    logging.disable(logging.WARNING)
    torch.set_grad_enabled(False)
    logits, records = {}, {}
    print("| variant | KL from safetensors | from GGUF |\n| --- | --- | --- |")
    for name in VARIANTS:
        with tempfile.TemporaryDirectory() as scratch:
            source, path = family(name), Path(scratch, "converted.gguf")
            folder = source.write_folder(Path(scratch, "model"))
            oracle, report = AutoModelForCausalLM.from_pretrained(
                folder, dtype=torch.float32, output_loading_info=True
            )
            assert not any(report.values()), report
            # 300 tokens in one pass choose the same LongRoPE factors as a context of 512 does.
            expected = oracle(torch.tensor([tiny.TOKENS])).logits[0].numpy()
            logits[name] = expected[POSITIONS].astype(np.float16)
            if source.lost is not None:
                records[name] = {
                    "metadata": convert(source, folder, path),
                    "tensors": checksum(path),
                }
            figures = []
            for model in (folder, path) if source.lost == {} else (folder,):
                with Model.load(model, context_length=512) as ours:
                    figures.append(f"{kl(expected, ours.logits(tiny.TOKENS)):.1e} |")
            print(f"| {name} |", *figures, flush=True)
    np.savez_compressed(EXPECTED / "architectures.npz", **logits)
    lines = (f"{json.dumps(name)}: {json.dumps(record)}" for name, record in records.items())
    (EXPECTED / "converter.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
