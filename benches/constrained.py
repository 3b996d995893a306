"""How often constrained generation finishes and is valid, and what the constraint costs."""

import argparse
import asyncio
from statistics import median
from typing import Any, Literal

import regex
from pydantic import BaseModel

from models import gguf_file
from rushlight import AsyncModel, Grammar, Reply


class Address(BaseModel):
    street: str
    city: str


class Pet(BaseModel):
    name: str
    kind: Literal["cat", "dog", "bird"]


class Person(BaseModel):
    name: str
    age: int
    address: Address
    pets: list[Pet]


def ask(question: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": question}]


PERSON = ask("Ann Lee, 31, lives at 4 Elm Road in Leeds with her cat Tom. Describe her as JSON.")
MOOD = ask("How do you feel about the sea? Answer with emoji only.")
EMOJI = regex.compile(r"(?:[0-9#*]\ufe0f\u20e3|(?![0-9#*])\p{Emoji}|[\ufe0f\u200d])+")


def is_valid(reply: Reply, constraint: dict[str, Any]) -> bool:
    if "grammar" in constraint:
        return bool(EMOJI.fullmatch(reply.text))
    return bool(Person.model_validate_json(reply.text, strict=True) == reply.parsed)


async def relative_speed(
    model: AsyncModel, prompt: Any, constraint: dict[str, Any], seed: int
) -> float:
    """The same number of steps with and without the constraint, from one prompt."""
    before = model.stats().steps
    bound = await model.generate(prompt, seed=seed, max_tokens=96, **constraint)
    # An end token takes a step without being counted, so the steps themselves are.
    steps = model.stats().steps - before
    free = await model.generate(prompt, seed=seed, max_tokens=steps, ignore_eos=True)
    return free.timings.decode / bound.timings.decode


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="135M-Q8_0")
    parser.add_argument("--seeds", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=21)
    args = parser.parse_args()

    tasks: dict[str, tuple[Any, dict[str, Any]]] = {
        "nested Pydantic model": (PERSON, {"response_format": Person}),
        "emoji grammar": (MOOD, {"grammar": Grammar.builtin("emoji")}),
    }
    print(
        f"{args.model}, default sampling, at most 512 tokens, medians of {args.rounds} rounds\n\n"
        "| constraint | seeds | finished | valid | speed, of free decoding's (quartiles) |\n"
        "| --- | --- | --- | --- | --- |"
    )
    async with await AsyncModel.load(
        gguf_file(args.model), max_queue=None, drafting=False
    ) as model:
        for name, (prompt, constraint) in tasks.items():
            ratios = [
                await relative_speed(model, prompt, constraint, s) for s in range(args.rounds)
            ]
            low, *_, high = sorted(ratios)[args.rounds // 4 : -(args.rounds // 4) or None]
            replies = await asyncio.gather(
                *(
                    model.generate(prompt, seed=s, max_tokens=512, **constraint)
                    for s in range(args.seeds)
                )
            )
            finished = [reply for reply in replies if reply.finish_reason == "stop"]
            valid = sum(is_valid(reply, constraint) for reply in finished)
            print(
                f"| {name} | {args.seeds} | {len(finished)} | {valid} "
                f"| {median(ratios):.1%} ({low:.1%} to {high:.1%}) |",
                flush=True,
            )


if __name__ == "__main__":
    asyncio.run(main())
