"""Loads examples/service.py on loopback: wrong answers, growth, and the lag of its event loop."""

import argparse
import asyncio
import json
import logging
import multiprocessing
import os
import random
import socket
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import uvicorn
from fastapi import FastAPI

import service
import soak_hostile
from models import gguf_file
from process import count, memory, ticker
from rushlight import AsyncModel, Grammar, Model

T = TypeVar("T")
Address = tuple[str, int]
SUBJECTS = ["dragons", "cooking", "the sea", "chess", "Rome", "bees", "jazz", "trains", "maps"]
PARTS = 4


def serve(listener: socket.socket) -> None:
    lags: list[float] = []

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        nonlocal lags
        # The service still makes each request's log record, which would drown the table.
        logging.getLogger("rushlight.requests").propagate = False
        async with service.lifespan(app), ticker() as lags:
            yield

    async def probe() -> dict[str, int | float]:
        figures = dict(
            zip(("p50", "p99", "most"), np.percentile(lags or [0], [50, 99, 100]), strict=True)
        )
        lags.clear()
        counts = {name: count(name) for name in ("task", "fd")}
        kv = (await service.app.state.opening).model.stats()
        return {**figures, **counts, "rss": memory("VmRSS"), "kv": kv.kv_bytes + kv.cache_bytes}

    service.app.router.lifespan_context = lifespan
    service.app.post("/probe")(probe)
    # httptools would send chunks even to this client of HTTP/1.0, which reads the body raw.
    uvicorn.Server(uvicorn.Config(service.app, log_level="warning", http="h11")).run([listener])


async def post(address: Address, path: str, body: object, leave_after: float | None = None) -> str:
    """With `leave_after`, it hangs up after so many seconds or at the first text."""
    reader, writer = await asyncio.open_connection(*address)
    data = json.dumps(body)
    head = f"POST {path} HTTP/1.0\r\nContent-Type: application/json\r\nContent-Length: {len(data)}"
    writer.write(f"{head}\r\n\r\n{data}".encode())
    try:
        async with asyncio.timeout(leave_after):
            status = await reader.readuntil(b"\r\n\r\n")
            assert b" 200 " in status, status
            return (await reader.read(-1 if leave_after is None else 1)).decode(errors="ignore")
    except TimeoutError:
        return ""
    finally:
        writer.close()


async def soak(address: Address, answers: dict[str, str], args: argparse.Namespace) -> None:
    rng, outcomes = random.Random(0), Counter[str]()

    async def client(requests: Any) -> None:
        for number in requests:
            question = rng.choice(list(answers))
            leave_after = rng.uniform(0, 6) if number % 3 == 0 else None
            text = await post(address, "/answer", json.loads(question), leave_after)
            right = (
                answers[question] == text
                if leave_after is None
                else answers[question].startswith(text)
            )
            outcomes["wrong" if not right else "right" if leave_after is None else "left"] += 1

    await post(address, "/probe", None)
    print(
        "| requests | right | left early | wrong | memory without KV, MB | KV, MB | threads "
        "| descriptors | lag p50, p99, most, ms |\n" + "| --- " * 9 + "|"
    )
    for _ in range(PARTS):
        requests = iter(range(args.requests // PARTS))
        await asyncio.gather(*(client(requests) for _ in range(args.clients)))
        await asyncio.sleep(0.5)
        now = json.loads(await post(address, "/probe", None))
        row = [outcomes.total(), *(outcomes[name] for name in ("right", "left", "wrong"))]
        lags = ", ".join(f"{now[name] * 1e3:.1f}" for name in ("p50", "p99", "most"))
        sizes = [f"{size / 1e6:.1f}" for size in (now["rss"] - now["kv"], now["kv"])]
        print("|", *(f"{x} |" for x in (*row, *sizes, now["task"], now["fd"], lags)), flush=True)


async def pauses(source: Path, folder: Path) -> None:
    """The longest that each kind of work keeps a 10 ms ticker waiting."""

    async def watch(name: str, work: Awaitable[T]) -> T:
        start = time.perf_counter()
        async with ticker() as lags:
            result = await work
        print(f"| {name} | {time.perf_counter() - start:.2f} | {max(lags) * 1e3:.1f} |")
        return result

    print("| work | seconds | longest lag, ms |\n| --- | --- | --- |")
    schema = {"properties": {f"p{n}": {"pattern": f"^a{{{n % 50}}}b{n}"} for n in range(3000)}}
    async with await watch("load", AsyncModel.load(source)) as model:
        await watch("compile", asyncio.to_thread(Grammar.json_schema, schema))
        snapshot = await watch("prefill", model.prefill("word " * 4000))
        await watch("decode", model.generate("Once", max_tokens=200, ignore_eos=True))
        await watch("save", asyncio.to_thread(snapshot.save, folder / "long"))
    print()


def solo_answers(source: Path) -> dict[str, str]:
    """For each question as JSON, its answer with no cache and nothing else running."""
    answers = {}
    with Model.load(source, quantize="q8_0") as model:
        for seed in range(90):
            text = f"Question {seed // 2}: have you a book about {SUBJECTS[seed // 10]}?"
            question = service.Question(text=text, seed=seed, max_tokens=24)
            reply = model.generate(
                question.messages(), seed=seed, max_tokens=24, cache_salt=str(seed)
            )
            answers[question.model_dump_json()] = reply.text
    return answers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="135M-Q8_0")
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--kv-memory", type=int, help="by default small, to force evictions")
    parser.add_argument("--hostile", action="store_true", help="attack `rushlight.server` instead")
    parser.add_argument("--seconds", type=float, default=60, help="of each phase of that")
    args = parser.parse_args()

    source = gguf_file(args.model)
    if args.hostile:
        soak_hostile.run(source, args.kv_memory or 256 << 20, args.seconds)
        return
    with (
        tempfile.TemporaryDirectory() as folder,
        socket.create_server(("127.0.0.1", 0)) as listener,
    ):
        asyncio.run(pauses(source, Path(folder)))
        answers = solo_answers(source)
        os.environ.update(
            MODEL=str(source),
            SNAPSHOT=f"{folder}/system",
            KV_MEMORY=str(args.kv_memory or 32 << 20),
        )
        server = multiprocessing.get_context("spawn").Process(target=serve, args=(listener,))
        server.start()
        try:
            asyncio.run(soak(listener.getsockname(), answers, args))
        finally:
            server.terminate()
            server.join()


if __name__ == "__main__":
    main()
