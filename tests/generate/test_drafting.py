"""Drafting saves passes, and changes nothing else."""

import asyncio

import pytest

import samples
import tiny
from families import family
from rushlight import AsyncModel, Grammar, Model

RECORD = {
    "properties": {name: {"enum": ["the other", 12]} for name in ("first_name", "other", "third")},
    "required": ["first_name", "other", "third"],
    "additionalProperties": False,
    "type": "object",
}
# With only a few likely tokens, a random model often repeats itself.
NARROW = {"logit_bias": dict.fromkeys([100, 101], 9.0), "ignore_eos": True}
ASKS = [
    NARROW | {"temperature": 0},
    NARROW | {"logprobs": 2, "repeat_penalty": 1.1, "frequency_penalty": 0.02},
    NARROW | {"stop": "abbbba"},
    NARROW | {"overflow": "shift", "max_tokens": 300, "temperature": 0.3},
    {"response_format": RECORD, "logprobs": 1, "logit_bias": dict.fromkeys([12, 13, 16], -9.0)},
    {"grammar": Grammar.regex("(the€ other[ab]){9}")},
]


@pytest.mark.parametrize("source", [tiny.Tiny(), family("deepseek-v3")], ids=["llama", "deepseek"])
def test_chunks_are_the_same_with_drafting_on_and_off(source, tmp_path):
    path, asks = (
        source.write_folder(tmp_path),
        [{"seed": seed, **ask} for seed in range(6) for ask in ASKS],
    )

    async def run(drafting, together):
        async def chunks(ask):
            return [chunk async for chunk in model.stream("abab" * 3, **ask)]

        async with await AsyncModel.load(path, context_length=150, drafting=drafting) as model:
            groups = [asks[start : start + together] for start in range(0, len(asks), together)]
            return [
                c for group in groups for c in await asyncio.gather(*map(chunks, group))
            ], model.stats()

    (expected, plain), (alone, drafted) = asyncio.run(run(False, 1)), asyncio.run(run(True, 1))
    assert alone == expected == asyncio.run(run(True, 3))[0]
    assert plain.drafted_tokens == 0 < drafted.accepted_tokens < drafted.drafted_tokens
    assert drafted.steps + drafted.accepted_tokens == plain.steps


def test_forced_text_takes_one_pass_and_rejected_drafts_soon_stop(model):
    model.generate("?", grammar=Grammar.regex("[xy]abcdefgh[xy]"))
    assert model.stats().steps == 2
    before = model.stats().drafted_tokens
    model.generate(tiny.TOKENS, max_tokens=1000, ignore_eos=True, temperature=5, top_k=0, seed=0)
    assert model.stats().drafted_tokens - before < 20


@pytest.mark.hub
def test_a_trained_model_extracts_in_half_the_passes():
    fields = {
        key: {"type": "string"} for key in ["full_name", "street_address", "favourite_animal"]
    }
    schema = RECORD | {"properties": fields, "required": list(fields)}
    text = "Henrietta Oyelaran-Whitcombe of 14 Kittiwake Crescent loves axolotls."
    text += " Describe her as JSON."
    replies, steps = [], []
    for drafting in (False, True):
        with Model.load(samples.SMOLLM, quantize="q8_0", drafting=drafting) as model:
            replies.append(
                model.generate(
                    [{"role": "user", "content": text}],
                    response_format=schema,
                    temperature=0,
                    seed=0,
                )
            )
            steps.append(model.stats().steps)
    assert replies[0] == replies[1]
    assert steps[1] < steps[0] / 2
