"""Compares trained encoders with sentence-transformers on 500 texts, and records a few results.

Run it with `benches/run tests/oracles/encoders_trained.py [MODEL...]`.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer

import rushlight
from families import EXPECTED
from search_texts import varied

EMBEDDERS = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "intfloat/e5-small-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "ibm-granite/granite-embedding-small-english-r2",
]
# Models without sentence-transformers' files. They are larger, and get only the first 40 texts.
BASE_MODELS = [
    "google-bert/bert-base-uncased",
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
]
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "When will my order arrive?"
TEXTS = varied(500)
# The texts whose results the default tests compare.
RECORDED = slice(0, 40, 4)
MISSED = []
IN_FLOAT32 = {"model_kwargs": {"dtype": torch.float32}}


def forms(name, scratch):
    """The model as it downloads, quantized at load, and as a GGUF file."""
    rushlight.convert(name, file := Path(scratch, "model.gguf"), quantize="f16")
    return [("float", name, {}), ("Q8_0", name, {"quantize": "q8_0"}), ("F16 GGUF", file, {})]


def check_embedder(name, scratch):
    expected = SentenceTransformer(name, **IN_FLOAT32).encode(TEXTS, batch_size=16)
    for form, source, options in forms(name, scratch):
        with rushlight.Model.load(source, **options) as model:
            found = model.embed(TEXTS, truncate=True)
        lengths = [np.linalg.norm(it.astype(np.float64), axis=1) for it in (found, expected)]
        cosine = ((found * expected).sum(axis=1, dtype=np.float64) / lengths[0] / lengths[1]).min()
        print(f"{name}, {form}: the least cosine is {cosine:.7f}", flush=True)
        if cosine < (0.999 if form == "Q8_0" else 0.9999):
            MISSED.append(f"{name}, {form}")
        np.testing.assert_allclose(*lengths, rtol=0.02)
    return expected


def check_base_model(name):
    peer, texts = SentenceTransformer(name, **IN_FLOAT32), TEXTS[:40]
    expected = peer.encode(texts, batch_size=4, normalize_embeddings=True)
    with rushlight.Model.load(name) as model:
        cosine = (model.embed(texts, truncate=True) * expected).sum(axis=1, dtype=np.float64).min()
    print(f"{name}: the least cosine is {cosine:.7f}", flush=True)
    assert cosine > 0.9999


def check_reranker(name, scratch):
    pairs = [(QUERY, text) for text in TEXTS]
    expected = CrossEncoder(name, **IN_FLOAT32).predict(pairs, batch_size=16)
    for form, source, options in forms(name, scratch):
        with rushlight.Model.load(source, **options) as model:
            ranked = model.rerank(QUERY, TEXTS, truncate=True)
        error = max(abs(each.score - expected[each.index]) for each in ranked)
        print(f"{name}, {form}: the greatest difference is {error:.1e}", flush=True)
        if form == "float" and error > 1e-3:
            MISSED.append(name)
    return expected


def main():
    path = EXPECTED / "trained_encoders.npz"
    recorded = dict(np.load(path)) if path.exists() else {}
    for name in sys.argv[1:] or [*EMBEDDERS, RERANKER, *BASE_MODELS]:
        if name in BASE_MODELS:
            check_base_model(name)
            continue
        with tempfile.TemporaryDirectory() as scratch:
            expected = (check_reranker if name == RERANKER else check_embedder)(name, scratch)
        if name in (EMBEDDERS[0], RERANKER):
            recorded[name.split("/")[1]] = expected[RECORDED]
    np.savez_compressed(path, **recorded)
    assert not MISSED, MISSED


if __name__ == "__main__":
    main()
