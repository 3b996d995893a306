"""Throughput and time to first token on loopback, beside llama-cpp-python's server, turn about.

The clients share the server's cores, so they are bare sockets that only count events.
"""

import argparse
import asyncio
import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from statistics import median

import uvloop

from models import gguf_file
from rushlight import AsyncModel, GenerateOptions, Message

TOKENS = 48
# SmolLM2's end tokens are banned, so that every answer has the same length.
OPTIONS: GenerateOptions = {
    "max_tokens": TOKENS,
    "temperature": 0.8,
    "logit_bias": {"0": -100, "2": -100},
}
TOPICS = ["the sea", "a lost key", "bread", "an old clock", "winter", "a red bicycle", "bees"]

Client = Callable[[list[Message], int], AsyncIterator[object]]
"""Yields once the first token is there, and ends with the answer."""


async def in_process(
    model: AsyncModel, messages: list[Message], seed: int
) -> AsyncIterator[object]:
    async for chunk in model.stream(messages, **OPTIONS | {"seed": seed}):
        yield chunk


@dataclass(frozen=True)
class Protocol:
    """One of the chat APIs, as far as a client that only counts events needs it."""

    path: str
    messages: str
    """The name of the parameter."""
    opening_events: int
    """Those that come before the first token."""
    at_limit: bytes
    """What an answer has if it reached `max_tokens`."""


CHAT = Protocol("/v1/chat/completions", "messages", 1, b'"length"')
RESPONSES = Protocol("/v1/responses", "input", 2, b'"reason":"max_output_tokens"')
MESSAGES = Protocol("/v1/messages", "messages", 1, b'"stop_reason":"max_tokens"')


async def over_http(
    port: int, api: Protocol, messages: list[Message], seed: int
) -> AsyncIterator[object]:
    body = json.dumps({api.messages: messages, "seed": seed, "stream": True, **OPTIONS})
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(
        f"POST {api.path} HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\n"
        f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode()
    )
    seen, has_begun = bytearray(), False
    while data := await reader.read(1 << 16):
        seen += data
        if has_begun := has_begun or seen.count(b"data: ") > api.opening_events:
            yield data
    writer.close()
    if api.at_limit not in seen:
        raise RuntimeError(f"the answer ended early: {seen[-300:]!r}")


async def crowd(client: Client, size: int, turn: int) -> tuple[float, float]:
    """Tokens per second over all clients, and the median of their seconds to the first token."""
    start = time.perf_counter()

    async def one(seed: int) -> float:
        ask = f"{seed}: Tell a long story about {TOPICS[seed % len(TOPICS)]}."
        times = [
            time.perf_counter() async for _ in client([{"role": "user", "content": ask}], seed)
        ]
        return times[0] - start

    firsts = await asyncio.gather(*(one(1000 * turn + 100 * size + n) for n in range(size)))
    return size * TOKENS / (time.perf_counter() - start), median(firsts)


@contextmanager
def server(*arguments: str) -> Iterator[int]:
    """Runs a module as a server, and gives its port."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", *arguments, "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.2)
            yield port
        finally:
            process.terminate()


async def compare(name: str, rounds: int, peer_rounds: int) -> None:
    path, threads = str(gguf_file(name)), str(len(os.sched_getaffinity(0)))
    # By default its newest request cuts off the one that is running.
    peer = ["--model", path, "--interrupt_requests", "false", "--verbose", "false"]
    peer += ["--n_threads", threads, "--n_threads_batch", threads]
    with (
        server("rushlight", "serve", path) as ours,
        server("llama_cpp.server", *peer) as theirs,
        await AsyncModel.load(path) as model,
    ):
        clients: list[Client] = [partial(in_process, model)]
        clients += [partial(over_http, port, CHAT) for port in (ours, theirs)]
        for client in clients:
            await crowd(client, 1, 0)
        for size in (1, 8, 32):
            turns: list[list[tuple[float, float]]] = [[], [], []]
            for turn in range(1, 1 + rounds * (3 if size == 1 else 1)):
                for index in [0, 1][:: (-1) ** turn] + [2] * (turn <= peer_rounds or size == 1):
                    turns[index].append(await crowd(clients[index], size, turn))
                    await asyncio.sleep(0.1)
            rates, firsts = ([median(it[side] for it in own) for own in turns] for side in (0, 1))
            shares, gains = (
                [a[0] / b[0] for a, b in zip(turns[1], turns[other], strict=False)]
                for other in (0, 2)
            )
            print(
                f"| {size} | {rates[1]:.0f} | {median(shares):.1%} ({min(shares):.0%} to "
                f"{max(shares):.0%}) | {rates[2]:.0f} | {median(gains):.1f}x "
                f"| {1e3 * firsts[1]:,.0f} | {1e3 * firsts[2]:,.0f} |",
                flush=True,
            )


async def compare_protocols(name: str, rounds: int) -> None:
    """Prints each protocol's throughput as a share of the in-process one in the same round."""
    path = str(gguf_file(name))
    with server("rushlight", "serve", path) as port, await AsyncModel.load(path) as model:
        clients: list[Client] = [partial(in_process, model)]
        clients += [partial(over_http, port, api) for api in (CHAT, RESPONSES, MESSAGES)]
        for client in clients:
            await crowd(client, 1, 0)
        for size, count in ((1, 3 * rounds), (8, rounds)):
            rates: list[list[float]] = [[] for _ in clients]
            for turn in range(count):
                for index in ((turn + step) % len(clients) for step in range(len(clients))):
                    # Each has prompts of its own, or the server's would be in its prefix cache.
                    rate, _ = await crowd(clients[index], size, 10 + len(clients) * turn + index)
                    rates[index].append(rate)
            cells = [f"{size}", f"{median(rates[0]):.0f}"]
            for own in rates[1:]:
                shares = [a / b for a, b in zip(own, rates[0], strict=True)]
                cells.append(f"{median(shares):.1%} ({min(shares):.0%} to {max(shares):.0%})")
            print("|", " | ".join(cells), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="135M-Q8_0")
    parser.add_argument(
        "--rounds", type=int, default=9, help="a lone client gets three times these"
    )
    parser.add_argument("--peer-rounds", type=int, default=2, help="the peer's, with many clients")
    parser.add_argument("--protocols", action="store_true", help="compare those, with no peer")
    args = parser.parse_args()
    if args.protocols:
        print("| clients | in-process, tokens/s | Chat Completions | Responses | Messages |")
        print("| --- " * 5 + "|")
        return uvloop.run(compare_protocols(args.model, args.rounds))
    print(
        "| clients | tokens/s | of in-process (range) | llama-cpp-python | ratio "
        "| first token, ms | llama-cpp-python |\n| --- | --- | --- | --- | --- | --- | --- |"
    )
    uvloop.run(compare(args.model, args.rounds, args.peer_rounds))


if __name__ == "__main__":
    main()
