"""Records in tests/expected what transformers computes. Run it with `benches/run`.

It also has llama.cpp run the tests' GGUF files, to show that they are written as it reads them.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import torch
from llama_cpp import Llama
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

import samples
import tiny

EXPECTED = Path(__file__).parent.parent / "expected"


def load(source):
    return AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)


def tiny_logits(scratch):
    for name, overrides in tiny.VARIANTS.items():
        model = tiny.Tiny(overrides)
        logits = load(model.write_folder(scratch / name))(torch.tensor([tiny.TOKENS])).logits[0]
        path = str(model.write_gguf(scratch / f"{name}.gguf"))
        peer = Llama(path, n_ctx=512, logits_all=True, verbose=False)
        peer.eval(tiny.TOKENS)
        np.testing.assert_allclose(peer.scores[: len(tiny.TOKENS)], logits, atol=0.05, err_msg=name)
        yield name, logits[tiny.POSITIONS].numpy()


def chat_ids(tokenizer, chat):
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)


def tokenization(tokenizer):
    return {
        "texts": [tokenizer.encode(text) for text in samples.TEXTS],
        "chats": [chat_ids(tokenizer, chat) for chat in samples.CHATS],
    }


def smollm():
    tokenizer, model = AutoTokenizer.from_pretrained(samples.SMOLLM), load(samples.SMOLLM)
    prompt = torch.tensor([chat_ids(tokenizer, samples.CHATS[0])])
    top = model(prompt).logits[0].log_softmax(-1).topk(3)
    greedy = model.generate(prompt, do_sample=False, max_new_tokens=30)[0, prompt.shape[1] :]
    return tokenization(tokenizer) | {
        "top_ids": top.indices.tolist(),
        "top_logprobs": top.values.double().numpy().round(4).tolist(),
        "greedy": greedy.tolist(),
    }


def main():
    torch.set_grad_enabled(False)
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        np.savez(EXPECTED / "logits.npz", **dict(tiny_logits(scratch)))
        byte_level, sentence_piece = (
            PreTrainedTokenizerFast.from_pretrained(tiny.Tiny({}, v).write_folder(scratch / name))
            for name, v in {"bpe": tiny.byte_level(), "spm": tiny.sentence_piece()}.items()
        )
    templates = {
        name: byte_level.apply_chat_template(
            samples.TEMPLATE_MESSAGES, chat_template=t, tokenize=False, add_generation_prompt=True
        )
        for name, t in samples.TEMPLATES.items()
    }
    records = {
        "templates": templates,
        "byte_level": tokenization(byte_level),
        "sentence_piece": tokenization(sentence_piece),
        "smollm": smollm(),
    }
    lines = (f"{json.dumps(name)}: {json.dumps(record)}" for name, record in records.items())
    (EXPECTED / "transformers.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
