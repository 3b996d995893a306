"""Records llama.cpp's logits for the file of grid_models.py. Run it with `benches/run`.

It also has llama.cpp quantize a tiny model, to each vector-quantized format and to a Q4_K_M with
some tensors in them, and prints how far each engine is from that file's weights in F32.
"""

import ctypes
import tempfile
from pathlib import Path

import peers

# isort: split
import gguf
import llama_cpp
import numpy as np

import tiny
from families import EXPECTED, kl
from grid_models import GRID_FORMATS, SIZES, write_mixed
from rushlight import Model, convert


def quantize(source, target, overrides):
    """To Q4_K_M, but for the tensors that match a pattern of `overrides`."""
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_K_M
    # Some formats need an importance matrix. Each list ends with an entry of zeros.
    ones = (ctypes.c_float * SIZES["intermediate_size"])(*[1.0] * SIZES["intermediate_size"])
    rows = [(it.name.encode(), ones, int(it.shape[0])) for it in gguf.GGUFReader(source).tensors]
    importance = (llama_cpp.llama_model_imatrix_data * (len(rows) + 1))(*rows)
    rows = [(key.encode(), gguf.GGMLQuantizationType[kind]) for key, kind in overrides.items()]
    types = (llama_cpp.llama_model_tensor_override * (len(rows) + 1))(*rows)
    fields = dict(type(options)._fields_)
    options.imatrix = ctypes.cast(importance, fields["imatrix"])
    options.tt_overrides = ctypes.cast(types, fields["tt_overrides"])
    assert not llama_cpp.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(options))
    formats = {it.tensor_type.name for it in gguf.GGUFReader(target).tensors}
    assert formats >= set(overrides.values()), formats


def logits(path):
    with Model.load(path, context_length=512) as model:
        return model.logits(tiny.TOKENS)


def main():
    silence = llama_cpp.llama_log_callback(lambda *_: None)
    llama_cpp.llama_log_set(silence, None)
    files = {name: {"blk": name} for name in GRID_FORMATS}
    files["Q4_K_M with IQ3_S and IQ2_S"] = {r"0\.ffn_down": "IQ3_S", r"1\.(ffn_up|attn_k)": "IQ2_S"}
    with tempfile.TemporaryDirectory() as scratch:
        source, path, wide = (Path(scratch, f"{it}.gguf") for it in ("source", "model", "wide"))
        recorded = peers.llama_cpp_logits(write_mixed(path))[tiny.POSITIONS]
        np.save(EXPECTED / "grid_formats.npy", recorded.astype(np.float16))

        tiny.Tiny(SIZES).write_gguf(source)
        print(
            "| file | KL from llama.cpp | from F32 | llama.cpp's from F32 |" + "\n|" + " --- |" * 4
        )
        for name, overrides in files.items():
            quantize(source, path, overrides)
            convert(path, wide, quantize="f32")
            ours, theirs, exact = logits(path), peers.llama_cpp_logits(path), logits(wide)
            wide.unlink()
            figures = [kl(theirs, ours), kl(exact, ours), kl(exact, theirs)]
            print(f"| {name} | {' | '.join(f'{it:.1e}' for it in figures)} |", flush=True)
            assert figures[1] < figures[2] < 1e-2


if __name__ == "__main__":
    main()
