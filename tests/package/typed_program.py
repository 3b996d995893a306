"""A user's program, which test_types.py gives to mypy. It is never run."""

from collections.abc import Mapping
from enum import Enum
from typing import Any, Literal, assert_type

import numpy as np
from openai.types.chat import ChatCompletionMessageParam, ChatCompletionToolParam
from pydantic import BaseModel

import rushlight
from rushlight import AsyncModel, Device, Message, Model, Quantization, Reply, Role, Tool, Usage


class Cat(BaseModel):
    name: str


class Dog(BaseModel):
    name: str


class Size(Enum):
    SMALL = "small"


def weather(city: str) -> str:
    return city


def messages(model: Model, role: Role, text: str) -> None:
    model.generate([{"role": "system", "content": text}, {"role": role, "content": text}])
    model.generate([{"role": "user", "content": [{"type": "text", "text": text}]}])
    model.generate([{"role": "tool", "content": text, "tool_call_id": "1"}])
    model.generate([{"role": "usr", "content": text}])  # typo
    model.generate([{"rol": "user", "content": text}])  # typo
    model.stream([{"role": "user", "contents": text}])  # typo
    model.classify([{"role": "usr", "content": text}], ["a"])  # typo
    model.tokenizer.encode_chat([{"role": "usr", "content": text}])  # typo
    model.generate_many([[{"role": "usr", "content": text}]])  # typo
    model.generate({"role": "user", "content": text})  # typo
    history: list[Message] = [{"role": "user", "content": text}]
    history += [{"role": "assistent", "content": text}]  # typo
    history.append({"role": "user", "text": text})  # typo
    first: Message = {"role": "sytem", "content": text}  # typo
    history.append(model.generate([first, *history]).message)
    print(history[-1]["content"].upper(), history[-1].get("name"), dict(history[0]))


def untyped_prompts(
    model: Model, loose: list[dict[str, Any]], mappings: list[Mapping[str, Any]], role: str
) -> None:
    plain = [{"role": role, "content": "Hi"}]
    assert_type(plain, list[dict[str, str]])
    mixed = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    model.generate(plain)
    model.generate_many([plain, plain])
    model.generate_many([{"role": "user", "content": it}] for it in "ab")
    model.generate(mixed)
    model.generate(loose, negative_prompt=plain)
    model.generate(mappings)
    model.generate([*plain, {"role": "user", "content": "Hi"}])
    model.generate(plain + [{"role": "user", "content": "Hi"}])  # noqa: RUF005
    model.tokenizer.encode_chat(plain)
    loose.append(model.generate("Hi").message)
    plain.append(model.generate([1, 2]).message)
    model.generate(model.tokenize("Hi"))
    model.generate(np.arange(3))


def tools(model: Model, loose: list[dict[str, Any]]) -> None:
    function = {"name": "now", "description": "The time."}
    plain = [{"type": "function", "function": function}]
    model.generate("Hi", tools=plain)
    model.generate("Hi", tools=loose)
    model.generate("Hi", tools=[weather, Cat, {"type": "function", "function": function}])
    model.generate("Hi", tools=[{"type": "function", "function": {"name": "a", "parameters": {}}}])
    model.generate("Hi", tools=[{"type": "functon", "function": {"name": "a"}}])  # typo
    model.generate("Hi", tools=[{"type": "function", "function": {"nme": "a"}}])  # typo
    typed: list[Tool] = [{"type": "function", "function": {"name": "a", "params": {}}}]  # typo
    model.generate("Hi", tools=typed)


def openai_types(
    model: Model, chat: list[ChatCompletionMessageParam], tools: list[ChatCompletionToolParam]
) -> None:
    model.generate(chat, tools=tools)
    history: list[Message] = [*chat, {"role": "user", "content": "Hi"}]
    model.generate(history, tools=[*tools, weather])


def loading(source: str, quantize: Quantization | None, device: Device) -> None:
    Model.load(source, quantize=quantize, device=device)
    Model.load(source, quantize="Q4_K_M", device="cuda:1")
    Model.load(source, quantize="q4km")  # typo
    Model.load(source, device="gpu")  # typo
    rushlight.convert(source, "out.gguf", quantize="q8")  # typo


async def results(model: Model, other: AsyncModel, schema: dict[str, Any], text: str) -> None:
    assert_type(model.generate("Hi", response_format=Cat).parsed, Cat)
    assert_type(model.generate("Hi", response_format=list[Cat]).parsed, list[Cat])
    assert_type(model.generate("Hi", response_format=Cat | Dog).parsed, Cat | Dog)
    assert_type(model.stream("Hi", response_format=Cat | None).result().parsed, Cat | None)
    assert_type(model.generate("Hi", response_format=Literal["a", 1]).parsed, Literal["a", 1])
    assert_type((await other.generate("Hi", response_format=Cat | Dog)).parsed, Cat | Dog)
    assert_type((await other.stream("Hi", response_format=int | str).result()).parsed, int | str)
    assert_type(model.generate("Hi"), Reply[Any])
    assert_type(next(model.generate_many(["Hi"], response_format=Cat | Dog)).parsed, Cat | Dog)
    assert_type(model.generate("Hi", response_format=schema), Reply[Any])
    assert_type(model.generate("Hi", response_format=text), Reply[Any])
    assert_type(model.generate("Hi", response_format='{"type": "object"}'), Reply[Any])
    assert_type(model.classify("Hi", Literal["a", "b"]).label, Literal["a", "b"])
    assert_type((await other.classify("Hi", Literal["a", "b"])).label, Literal["a", "b"])
    assert_type(model.classify("Hi", Size).label, Size)
    assert_type(model.classify("Hi", ["a", "b"]).label, str)
    try:
        assert_type(model.stream("Hi").usage, Usage)
    except rushlight.GenerationTimeoutError as error:
        assert_type(error.reply.usage, Usage)
