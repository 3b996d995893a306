"""Runs a streamed tool loop and a structured answer through each agent framework, on loopback.

It also checks that LiteLLM and LangChain raise their own errors for a full context.

It needs `openai-agents`, `pydantic-ai-slim[openai,anthropic]`, `instructor`, `langchain-openai` and
`litellm` beside Rushlight's `server` extra, and tests/support on the path. Each has its defaults,
but for tracing and for the tables that LiteLLM would download.
"""

import asyncio
import os
import sys
import traceback
from dataclasses import replace

os.environ |= {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false"}
os.environ |= {"OPENAI_API_KEY": "key", "ANTHROPIC_API_KEY": "key", "NO_PROXY": "127.0.0.1"}
os.environ |= {
    f"LITELLM_LOCAL_{table}": "True"
    for table in ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS", "BLOG_POSTS")
}

import pytest
from pydantic import BaseModel

from rushlight import ToolCall
from rushlight.server import create_app
from rushlight.testing import fake_model
from servers import keep_to_loopback, serving

OSLO = ToolCall("", "weather", '{"city": "Oslo"}')
ASKED = []
TOO_LONG = [{"role": "user", "content": "word " * 20_000}]


class Person(BaseModel):
    name: str


def weather(city: str) -> str:
    """Gives a city's weather."""
    ASKED.append(city)
    return "Wet."


async def openai_agents():
    import agents
    import openai

    agents.set_default_openai_client(openai.AsyncOpenAI(), use_for_tracing=False)
    tools = [agents.function_tool(weather)]
    run = agents.Runner.run_streamed(agents.Agent("a", model="any", tools=tools), "Well?")
    async for _ in run.stream_events():
        pass
    typed = await agents.Runner.run(agents.Agent("b", model="any", output_type=Person), "Who?")
    return run.final_output, typed.final_output


async def pydantic_ai(name):
    from pydantic_ai import Agent

    async with Agent(name, tools=[weather]).run_stream("Well?") as run:
        text = await run.get_output()
    return text, (await Agent(name, output_type=Person).run("Who?")).output


async def langchain_openai():
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model="any")
    chat, with_tools = [{"role": "user", "content": "Well?"}], model.bind_tools([weather])
    for _ in range(2):
        first, *rest = with_tools.stream(chat)
        chat.append(turn := sum(rest, first))
        for call in turn.tool_calls:
            chat.append(
                {"role": "tool", "tool_call_id": call["id"], "content": weather(**call["args"])}
            )
    return turn.content, model.with_structured_output(Person).invoke("Who?")


async def instructor():
    """It runs no tools, so its two steps are a streamed object and a whole one."""
    import instructor
    import openai

    class weather(BaseModel):
        city: str

    create = instructor.from_openai(openai.OpenAI()).chat.completions
    ask = {"model": "any", "messages": [{"role": "user", "content": "Well?"}]}
    *_, last = create.create_partial(response_model=weather, **ask)
    ASKED.append(last.city)
    return "Rain.", create.create(response_model=Person, **ask)


async def litellm_context():
    import litellm

    litellm.suppress_debug_info = True
    for model in ("openai/any", "anthropic/any", "hosted_vllm/any"):
        base = os.environ["ANTHROPIC_BASE_URL" if "anthropic" in model else "OPENAI_BASE_URL"]
        for stream in (False, True):
            with pytest.raises(litellm.ContextWindowExceededError):
                litellm.completion(model, TOO_LONG, stream=stream, api_base=base, api_key="key")
    with pytest.raises(litellm.ContextWindowExceededError):
        litellm.responses(TOO_LONG, "openai/any")


async def langchain_context():
    from langchain_core.exceptions import ContextOverflowError
    from langchain_openai import ChatOpenAI

    for use_responses_api in (False, True):
        model = ChatOpenAI(model="any", use_responses_api=use_responses_api)
        for ask in (model.invoke, model.stream):
            with pytest.raises(ContextOverflowError):
                list(ask(TOO_LONG))


def as_call(name):
    return ToolCall("", name, '{"name": "Ada"}')


RUNS = {
    "openai-agents": (openai_agents, [OSLO, "Rain.", {"name": "Ada"}]),
    "pydantic-ai, OpenAI": (
        lambda: pydantic_ai("openai:any"),
        [OSLO, "Rain.", as_call("final_result")],
    ),
    "pydantic-ai, Anthropic": (
        lambda: pydantic_ai("anthropic:any"),
        [OSLO, "Rain.", as_call("final_result")],
    ),
    "langchain-openai": (langchain_openai, [OSLO, "Rain.", {"name": "Ada"}]),
    "instructor": (instructor, [replace(OSLO, name="Partialweather"), as_call("Person")]),
    "litellm, a full context": (litellm_context, []),
    "langchain-openai, a full context": (langchain_context, []),
}


def main():
    keep_to_loopback()
    failures = 0
    for name, (run, replies) in RUNS.items():
        ASKED.clear()
        model = fake_model(replies, context_length=4096)
        with model, serving(create_app(model, api_key="key")) as http:
            os.environ["OPENAI_BASE_URL"] = f"{http.base_url}/v1"
            os.environ["ANTHROPIC_BASE_URL"] = str(http.base_url)
            try:
                answers = asyncio.run(run())
                if replies:
                    assert (answers[0], answers[1].name, ASKED) == ("Rain.", "Ada", ["Oslo"])
                print(f"{name}: passed")
            except (Exception, pytest.fail.Exception):
                print(f"{name}: FAILED\n{traceback.format_exc(limit=-2)}")
                failures += 1
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
