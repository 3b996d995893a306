"""Checks GPT-2's trained weights. Run it with `benches/run`, with the models if not both.

It prints how far Rushlight and llama.cpp are from transformers over a whole context, and records
what transformers makes of a story under DistilGPT2.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import peers
import torch
from huggingface_hub import snapshot_download
from llama_cpp import Llama
from transformers import AutoModelForCausalLM, AutoTokenizer

import samples
from families import EXPECTED, kl
from rushlight import Model, convert

MODELS = ["distilbert/distilgpt2", "openai-community/gpt2"]
FILES = ["config.json", "generation_config.json", "tokenizer*.json", "model.safetensors"]
PROSE = (Path(__file__).parents[2] / "docs/architecture.md").read_text(encoding="utf-8")
# Every eighth position, up to the last that the models have.
ROWS = slice(7, None, 8)


def record(model: Any, ids: list[int]) -> None:
    prompt = torch.tensor([ids])
    greedy = model.generate(prompt, do_sample=False, max_new_tokens=16)[0, len(ids) :].tolist()
    perplexity = float(model(prompt, labels=prompt).loss.exp())
    found = {"prompt": ids, "greedy": greedy, "perplexity": perplexity}
    (EXPECTED / "gpt2.json").write_text(json.dumps(found) + "\n")


def rushlight_logits(path: Path, ids: list[int]) -> Any:
    with Model.load(path) as model:
        assert model.tokenize(PROSE)[: len(ids)] == ids
        return np.array(model.logits(ids)[ROWS])


def llama_cpp_logits(path: Path, ids: list[int]) -> Any:
    peer = Llama(str(path), n_ctx=1024, n_threads_batch=1, logits_all=True, verbose=False)
    assert peer.tokenize(PROSE.encode())[: len(ids)] == ids
    peer.eval(ids)
    return np.array(peer.scores[: len(ids)][ROWS])


def compare(name: str, scratch: Path) -> None:
    folder = Path(snapshot_download(name, allow_patterns=FILES))
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    if name == MODELS[0]:
        record(model, tokenizer.encode(samples.STORY))
    ids = tokenizer.encode(PROSE)[:1024]
    expected = model(torch.tensor([ids])).logits[0, ROWS].numpy()
    print(f"| {name} | safetensors | {kl(expected, rushlight_logits(folder, ids)):.1e} | |")

    # llama.cpp's converter fails on the causal masks in the published checkpoints.
    model.save_pretrained(saved := scratch / "saved")
    tokenizer.save_pretrained(saved)
    path, kind = scratch / "model.gguf", peers.get_model_class("GPT2LMHeadModel")
    writers = {
        "llama.cpp's Q8_0": lambda: kind(saved, peers.gguf.LlamaFileType.MOSTLY_Q8_0, path).write(),
        "convert's F16": lambda: convert(folder, path, quantize="f16"),
        "convert's Q8_0": lambda: convert(folder, path, quantize="q8_0"),
    }
    for label, write in writers.items():
        write()
        found = [kl(expected, run(path, ids)) for run in (rushlight_logits, llama_cpp_logits)]
        print(f"| {name} | {label} | {found[0]:.1e} | {found[1]:.1e} |", flush=True)
        path.unlink()


if __name__ == "__main__":
    print("| model | file | Rushlight's KL | llama.cpp's |\n| --- | --- | --- | --- |")
    for name in sys.argv[1:] or MODELS:
        with tempfile.TemporaryDirectory() as scratch:
            compare(name, Path(scratch))
