"""Records what PEFT and transformers make of adapters, guidance, hidden states and perplexity.

Run it with `benches/run`. It also has llama.cpp's converter write adapters, to show that the
tests write theirs alike.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, TypicalLogitsWarper

import adapters
import samples
import tiny
from families import EXPECTED, checksum


def load(source):
    return AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)


def adapted(scratch):
    for name, make in adapters.VARIANTS.items():
        adapter = make()
        base = load(adapter.base.write_folder(scratch / name))
        model = PeftModel.from_pretrained(base, adapter.write_folder(scratch / f"{name}-lora"))
        yield f"lora-{name}", model(torch.tensor([tiny.TOKENS])).logits[0, tiny.POSITIONS].half()

    converter = os.environ["RUSHLIGHT_PEERS"] + "/source/vendor/llama.cpp/convert_lora_to_gguf.py"
    for name in ["all", "qwen35", "qwen35-halves", "gemma4-e", "gemma4-keys"]:
        adapter, base, theirs = adapters.VARIANTS[name](), scratch / name, scratch / "theirs.gguf"
        if name.startswith("qwen35"):
            # The converter takes only a Qwen3.5 with a multi-token-prediction block.
            adapter.base.config["mtp_num_hidden_layers"] = 1
            adapter.base.write_folder(base)
        flags = ["--base", base, "--outtype", "f32", "--outfile", theirs]
        subprocess.run([sys.executable, converter, scratch / f"{name}-lora", *flags], check=True)
        assert checksum(adapter.write_gguf(scratch / "ours.gguf")) == checksum(theirs), name


def guided(model, scale, negative, penalty):
    prompt = torch.tensor([samples.GUIDED_PROMPT])
    return model.generate(
        prompt,
        guidance_scale=scale,
        negative_prompt_ids=negative and torch.tensor([negative]),
        repetition_penalty=penalty,
        do_sample=False,
        max_new_tokens=20,
        eos_token_id=None,
    )[0, prompt.shape[1] :].tolist()


def perplexity(model, tokens, window, stride):
    """As in transformers' guide: a token counts in the first window that has it."""
    total, count, seen = 0.0, 0, 0
    for start in range(0, len(tokens), stride):
        ids = torch.tensor([tokens[start : start + window]])
        labels = ids.clone()
        labels[0, : max(seen - start, 1)] = -100
        if scored := int((labels != -100).sum()):
            total, count = total + scored * float(model(ids, labels=labels).loss), count + scored
        seen = start + window
    return float(np.exp(total / count))


def main():
    torch.set_grad_enabled(False)
    with tempfile.TemporaryDirectory() as folder:
        arrays = dict(adapted(Path(folder)))
        model = load(tiny.Tiny().write_folder(Path(folder, "tiny")))
    output = model(torch.tensor([tiny.TOKENS]), output_hidden_states=True)
    states = output.hidden_states[-1][0]
    arrays |= {"mean": states.mean(0), "last": states[-1]}
    typical = TypicalLogitsWarper(0.05)(None, output.logits[:, 33])[0].isfinite().nonzero()
    smollm, ids = (
        load(samples.SMOLLM),
        AutoTokenizer.from_pretrained(samples.SMOLLM).encode(samples.STORY),
    )
    records = {
        "guidance": [guided(model, *case) for case in samples.GUIDANCE],
        "typical": typical[:, 0].tolist(),
        "perplexity": [perplexity(model, tiny.TOKENS, *case) for case in samples.WINDOWS],
        "smollm": [perplexity(smollm, ids, window, window) for window in (8192, 32)],
    }
    np.savez_compressed(EXPECTED / "tools.npz", **{k: v.numpy() for k, v in arrays.items()})
    lines = (f"{json.dumps(name)}: {json.dumps(record)}" for name, record in records.items())
    (EXPECTED / "tools.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
