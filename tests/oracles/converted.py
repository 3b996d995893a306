"""Has llama.cpp run what `convert` makes of each architecture. Run it with `benches/run`."""

import tempfile
from pathlib import Path

import numpy as np
from llama_cpp import Llama

import tiny
from families import VARIANTS, family, kl
from llama2c import write_checkpoint, write_tokenizer
from rushlight import Model, convert


def sources(scratch):
    for name, overrides in tiny.VARIANTS.items():
        yield name, tiny.Tiny(overrides).write_folder(scratch / name)
    # llama.cpp ignores the settings that the others need, and always runs Phi-3 with no window.
    for name in (name for name, (_, lost) in VARIANTS.items() if lost == {}):
        changes = {"sliding_window": None} if "phi3" in name else {}
        # It ranks groups of experts by their best two, as only V3 does.
        changes |= {"n_group": 1, "topk_group": 1} if name == "deepseek-v2" else {}
        yield name, family(name, **changes).write_folder(scratch / name)
    write_tokenizer(pieces := tiny.sentence_piece(), scratch / "tokenizer.bin")
    yield "llama2.c", write_checkpoint(tiny.Tiny({}, pieces), scratch / "model.bin")


def main():
    print("| variant | KL of llama.cpp on the file, from Rushlight on the source |\n| --- | --- |")
    with tempfile.TemporaryDirectory() as folder:
        for name, source in sources(Path(folder)):
            convert(source, path := Path(folder, f"{name}.gguf"), quantize="f32")
            peer = Llama(str(path), n_ctx=512, logits_all=True, verbose=False)
            peer.eval(tiny.TOKENS)
            with Model.load(source, context_length=512) as model:
                assert peer.tokenize(b"the red fox") == model.tokenize("the red fox"), name
                found = kl(model.logits(tiny.TOKENS), np.array(peer.scores[: len(tiny.TOKENS)]))
            print(f"| {name} | {found:.1e} |", flush=True)
            assert found < 5e-3, name


if __name__ == "__main__":
    main()
