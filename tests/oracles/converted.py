"""Has llama.cpp run what `convert` makes of each architecture. Run it with `benches/run`.

With the names of variants in families.py as arguments, it runs only those.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import peers
from llama_cpp import Llama

import gemma4_cases
import gpt_oss
import qwen35_cases
import tiny
from changes import as_folder
from families import VARIANTS, family, kl
from llama2c import write_checkpoint, write_tokenizer
from rushlight import Model, convert
from vocabularies import KINDS

# What llama.cpp computes otherwise than transformers, from its own converter's files too: Phi-3's
# window, V2's ranking of groups, DeepSeek's YaRN without an `mscale_all_dim`, and YaRN that isn't
# truncated.
CHANGES = {
    "gpt-oss-moe": gpt_oss.yarn(truncate=True),
    "phi3-long": {"sliding_window": None},
    "deepseek-v2": {"n_group": 1, "topk_group": 1},
    "deepseek-v3-odd": {"rope_scaling": None},
}


def sources(scratch):
    if names := sys.argv[1:]:
        for name in names:
            yield name, family(name, **CHANGES.get(name, {})).write_folder(scratch / name)
        return
    for name, overrides in tiny.VARIANTS.items():
        yield name, tiny.Tiny(overrides).write_folder(scratch / name)
    # llama.cpp ignores the settings that the others need.
    for name in (name for name, (_, lost) in VARIANTS.items() if lost == {}):
        yield name, family(name, **CHANGES.get(name, {})).write_folder(scratch / name)
    for name, make in KINDS.items():
        yield f"{name}'s vocabulary", make().write_folder(scratch / f"{name}-vocabulary")
    for name, form in [("qwen35", qwen35_cases.publish), ("gemma4-e", gemma4_cases.publish)]:
        yield f"{name}, published", as_folder(form)(family(name), scratch / f"{name}-published")
    write_tokenizer(pieces := tiny.sentence_piece(), scratch / "tokenizer.bin")
    yield "llama2.c", write_checkpoint(tiny.Tiny({}, pieces), scratch / "model.bin")


def main():
    print("| variant | KL of llama.cpp on the file, from Rushlight on the source |\n| --- | --- |")
    with tempfile.TemporaryDirectory() as folder:
        for name, source in sources(Path(folder)):
            convert(source, path := Path(folder, f"{name}.gguf"), quantize="f32")
            peer = Llama(str(path), n_ctx=512, logits_all=True, verbose=False, **peers.OWN_YARN)
            peer.eval(tiny.TOKENS)
            with Model.load(source, context_length=512) as model:
                assert peer.tokenize(b"the red fox") == model.tokenize("the red fox"), name
                found = kl(model.logits(tiny.TOKENS), np.array(peer.scores[: len(tiny.TOKENS)]))
            print(f"| {name} | {found:.1e} |", flush=True)
            assert found < 5e-3, name


if __name__ == "__main__":
    main()
