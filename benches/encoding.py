"""Embeds one short query, and 256 passages, beside sentence-transformers and ONNX Runtime.

Run it with `benches/run benches/encoding.py [TURNS]`. Each engine has a process of its own, and
they take turns. The time includes tokenizing and pooling. The peers get their texts sorted by
length, in batches of the size that was fastest for them in a trial.
"""

import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from statistics import median
from typing import Any

from process import memory
from search_texts import passages

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
# The same weights as ONNX files, in float and with dynamic int8 quantization.
ONNX_MODEL = "Xenova/all-MiniLM-L6-v2"
THREADS = len(os.sched_getaffinity(0))
WORK = {"1 query": (["when will my order arrive?"], 200), "256 passages": (passages(256), 1)}
BATCH_SIZES = (1, 4, 8, 32)
# Each row is an engine of ours, a peer, and the least ratio that we aim for.
TARGETS = [
    ("Rushlight", "sentence-transformers", 1.3),
    ("Rushlight", "ONNX Runtime", 1.0),
    ("Rushlight Q8_0", "ONNX Runtime int8", 1.0),
]

Embed = Callable[[Sequence[str], int], Any]
"""Takes texts and a batch size."""


def rushlight(quantize: Any) -> Embed:
    from rushlight import Model

    model = Model.load(MODEL, quantize=quantize, threads=THREADS)
    return lambda texts, _: model.embed(texts)


def sentence_transformers() -> Embed:
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(THREADS)
    model = SentenceTransformer(MODEL, device="cpu")
    return lambda texts, size: model.encode(texts, batch_size=size, show_progress_bar=False)


def onnx_runtime(file: str) -> Embed:
    import numpy as np
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(hf_hub_download(ONNX_MODEL, f"onnx/{file}"), options)
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.enable_truncation(256)
    tokenizer.no_padding()

    def embed(texts: Sequence[str], size: int) -> Any:
        rows = [each.ids for each in tokenizer.encode_batch_fast(list(texts))]
        order = sorted(range(len(rows)), key=lambda index: len(rows[index]))
        vectors = np.empty((len(rows), 384), np.float32)
        for batch in (order[first : first + size] for first in range(0, len(order), size)):
            ids = np.zeros((len(batch), len(rows[batch[-1]])), np.int64)
            for row, index in zip(ids, batch, strict=True):
                row[: len(rows[index])] = rows[index]
            mask = (ids != 0).astype(np.int64)
            inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": ids * 0}
            sums = mask[:, None].astype(np.float32) @ session.run(None, inputs)[0]
            vectors[batch] = sums[:, 0] / np.linalg.norm(sums, axis=2)
        return vectors

    return embed


ENGINES: dict[str, Callable[[], Embed]] = {
    "Rushlight": lambda: rushlight(None),
    "sentence-transformers": sentence_transformers,
    "ONNX Runtime": lambda: onnx_runtime("model.onnx"),
    "Rushlight Q8_0": lambda: rushlight("q8_0"),
    "ONNX Runtime int8": lambda: onnx_runtime("model_quantized.onnx"),
}


def rate(embed: Embed, texts: Sequence[str], repeats: int, batch_size: int) -> float:
    """Texts a second."""
    start = time.perf_counter()
    for _ in range(repeats):
        embed(texts, batch_size)
    return repeats * len(texts) / (time.perf_counter() - start)


def serve(name: str, batch_size: int | None, connection: Connection) -> None:
    """Answers with the best batch size, or given one, with a rate for each work that it is sent."""
    embed, (texts, _) = ENGINES[name](), WORK["256 passages"]
    if batch_size is None:
        embed(texts[:32], 8)
        return connection.send(max(BATCH_SIZES, key=lambda it: rate(embed, texts[:128], 1, it)))
    connection.send(embed(texts[:16], batch_size))
    while work := connection.recv():
        connection.send(rate(embed, *WORK[work], batch_size))
    return connection.send(memory("VmHWM"))


def start(name: str, batch_size: int | None) -> tuple[Connection, Any]:
    """Starts an engine's process, and returns its connection and its first answer."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    context.Process(target=serve, args=(name, batch_size, theirs), daemon=True).start()
    theirs.close()
    return ours, ours.recv()


def main(turns: int) -> None:
    # The trial has a process of its own, so that the larger batches don't count as a peer's memory.
    sizes = {name: 1 if "Rushlight" in name else start(name, None)[1] for name in ENGINES}
    engines = {name: start(name, size) for name, size in sizes.items()}
    rates: dict[tuple[str, str], list[float]] = {}
    for work in [work for _ in range(turns) for work in WORK]:
        for name, (connection, _) in engines.items():
            # The threads of the engine before spin for a while after its last call.
            time.sleep(0.2)
            connection.send(work)
            rates.setdefault((name, work), []).append(connection.recv())

    print("| engine | batch | least cosine | 1 query | 256 passages | peak MiB |")
    print("| --- " * 6 + "|")
    for name, (connection, vectors) in engines.items():
        connection.send(None)
        cosine = (vectors * engines["sentence-transformers"][1]).sum(axis=1).min()
        cells = [name, "" if "Rushlight" in name else str(sizes[name]), f"{cosine:.4f}"]
        cells += [f"{median(rates[name, work]):,.0f}" for work in WORK]
        print(f"| {' | '.join(cells)} | {connection.recv() / 2**20:.0f} |")
    for (ours, peer, target), work in [(row, work) for row in TARGETS for work in WORK]:
        ratios = [a / b for a, b in zip(rates[ours, work], rates[peer, work], strict=True)]
        verdict = "" if median(ratios) >= target else " MISSED"
        print(
            f"{ours} over {peer}, {work}: {median(ratios):.2f}x "
            f"({min(ratios):.2f} to {max(ratios):.2f}), target {target:g}x{verdict}"
        )


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 5)
