"""The GGUF files that both engines run, made once with llama.cpp's own converter and quantizer."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

import huggingface_hub

from shapes import SHAPES

PEERS = Path(os.environ["RUSHLIGHT_PEERS"])
LLAMA_CPP = PEERS / "source/vendor/llama.cpp"
TRAINED = {
    "135M": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "360M": "HuggingFaceTB/SmolLM2-360M-Instruct",
}


def original(size: str) -> str:
    patterns = ["*.json", "*.txt", "*.safetensors"]
    return huggingface_hub.snapshot_download(TRAINED[size], allow_patterns=patterns)


def gguf_file(name: str) -> Path:
    """The file for a name such as `360M-Q8_0`. Those not in `TRAINED` have random weights."""
    path = PEERS / "models" / f"{name}.gguf"
    if path.exists():
        return path
    size, kind = name.rsplit("-", 1)
    partial = path.with_suffix(".partial")
    path.parent.mkdir(exist_ok=True)
    print(f"making {path.name}", file=sys.stderr)
    if kind != "F16" and not (kind == "BF16" and size in TRAINED):
        _quantize(gguf_file(f"{size}-F16"), partial, kind)
    elif size in SHAPES:
        SHAPES[size](partial, LLAMA_CPP / "models")
    else:
        command = [sys.executable, str(LLAMA_CPP / "convert_hf_to_gguf.py"), original(size)]
        subprocess.run([*command, "--outtype", kind.lower(), "--outfile", partial], check=True)
    return partial.rename(path)


def _quantize(source: Path, target: Path, kind: str) -> None:
    import llama_cpp

    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if llama_cpp.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(options)):
        raise RuntimeError(f"llama.cpp could not quantize {source}")
