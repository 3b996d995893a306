"""Records what sentence-transformers makes of the tiny encoders, and checks GGUF against llama.cpp.

Run it with `benches/run tests/oracles/encoders_tiny.py`.
"""

import dataclasses
import json
import tempfile
from pathlib import Path

import numpy as np
import peers
from llama_cpp import Llama
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import AutoConfig, PreTrainedConfig

import encoders
import rushlight
from encoders import EMBEDDERS, QUERY, RERANKERS, TEXTS
from families import EXPECTED

# llama.cpp's WordPiece always lowers the case, so it is compared on the other texts.
LOWER_CASE = [index for index, text in enumerate(TEXTS) if text.islower()]
WITH_LLAMA_CPP = ["bert", "roberta", "modernbert", "nomic"]


def own_fields(model_type):
    common = {each.name for each in dataclasses.fields(PreTrainedConfig)}
    fields = dataclasses.fields(AutoConfig.for_model(model_type))
    return sorted({each.name for each in fields} - common)


def converted_by_llama_cpp(source, folder, path):
    """Its converter, with the WordPiece vocabulary that each tiny encoder has."""
    job = peers.converter(source, folder, path)
    job.get_vocab_base_pre = lambda tokenizer: "bert-bge"
    job.set_vocab = lambda: peers.get_model_class("BertModel").set_vocab(job)
    job.write()
    return path


def check_gguf(name, source, folder, expected):
    """Each engine reads the other's file. Returns the tensors of llama.cpp's."""
    theirs = converted_by_llama_cpp(source, folder, folder / "theirs.gguf")
    rushlight.convert(folder, ours := folder / "ours.gguf", quantize="f32")
    texts, expected = [TEXTS[index] for index in LOWER_CASE], expected[LOWER_CASE]
    expected = expected / np.linalg.norm(expected, axis=1, keepdims=True)
    with rushlight.Model.load(theirs) as model:
        error = np.abs(model.embed(texts, normalize=True) - expected).max()
    peer = Llama(str(ours), embedding=True, n_ctx=512, n_threads=1, verbose=False)
    peer_error = np.abs([peer.embed(it, normalize=True) for it in texts] - expected).max()
    print(f"{name}: off by {error:.1e} from llama.cpp's file, and it by {peer_error:.1e} from ours")
    assert error < 1e-5
    assert peer_error < 5e-3
    return {it.name: it.shape.tolist() for it in peers.gguf.GGUFReader(theirs).tensors}


def main():
    outputs, tensors = {}, {}
    with tempfile.TemporaryDirectory() as scratch:
        for name, make in (EMBEDDERS | RERANKERS).items():
            folder = make().write_folder(Path(scratch, name))
            if name in RERANKERS:
                pairs = [(QUERY, text) for text in TEXTS if text]
                outputs[name] = CrossEncoder(str(folder)).predict(pairs, batch_size=1)
            else:
                outputs[name] = SentenceTransformer(str(folder)).encode(
                    [text for text in TEXTS if text or name != "a decoder"], batch_size=1
                )
        np.savez_compressed(EXPECTED / "encoders.npz", **outputs)
        for name in WITH_LLAMA_CPP:
            tensors[name] = check_gguf(name, EMBEDDERS[name](), Path(scratch, name), outputs[name])
    fields = {kind: own_fields(kind) for kind in encoders.CLASSES}
    recorded = {"fields": fields, "tensors": tensors}
    (EXPECTED / "encoders.json").write_text(json.dumps(recorded) + "\n")


if __name__ == "__main__":
    main()
