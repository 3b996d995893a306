"""Three questions at once. They share each forward pass, and none changes another's answer."""

import asyncio

from rushlight import AsyncModel


async def ask(model: AsyncModel, question: str) -> None:
    messages = [{"role": "user", "content": question}]
    async with model.stream(messages, max_tokens=48, seed=1) as stream:
        text = "".join([chunk.text async for chunk in stream])
    print(f"{question}\n{text}\n")


async def main() -> None:
    questions = ["Why is the sky blue?", "What is a prime number?", "Name a river in Egypt."]
    model = await AsyncModel.load("HuggingFaceTB/SmolLM2-360M-Instruct", quantize="q8_0")
    async with model:
        await asyncio.gather(*(ask(model, question) for question in questions))


asyncio.run(main())
