"""Records transformers' logits for the Ministral 3 of query_scale.py. Run it with `benches/run`.

It also prints how far Rushlight and llama.cpp are from them over all positions, on the files of
llama.cpp's converter and of our own.
"""

import tempfile
from pathlib import Path

import numpy as np
import peers

import tiny
from families import EXPECTED, kl
from query_scale import POSITIONS, ministral
from rushlight import Model, convert


def logits(path):
    with Model.load(path, context_length=512) as model:
        return model.logits(tiny.TOKENS)


def main():
    with tempfile.TemporaryDirectory() as scratch:
        source, theirs, ours = ministral(), Path(scratch, "theirs.gguf"), Path(scratch, "ours.gguf")
        folder = source.write_folder(Path(scratch, "model"))
        expected = peers.transformers_logits(peers.load(folder))
        np.save(EXPECTED / "query_scale.npy", expected[POSITIONS].astype(np.float16))
        peers.convert(source, folder, theirs)
        convert(folder, ours, quantize="f32")
        runs = [(logits, path) for path in (folder, theirs, ours)]
        for run, path in [*runs, (peers.llama_cpp_logits, theirs), (peers.llama_cpp_logits, ours)]:
            divergence = kl(expected, run(path))
            print(f"{run.__name__} of {path.name}: a KL of {divergence:.1e}")
            assert divergence < 1e-4


if __name__ == "__main__":
    main()
