"""A FastAPI service that reads its system prompt once, across requests, workers and restarts.

pip install fastapi uvicorn
uvicorn --app-dir examples service:app
curl -N localhost:8000/answer --json '{"text": "Why is the sky blue?"}'
"""

import asyncio
import logging
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Annotated, Literal

from fastapi import Depends, FastAPI, Request
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import BaseModel, Field

from rushlight import (
    AsyncModel,
    ContextLengthError,
    Message,
    OutputError,
    OverloadedError,
    Snapshot,
    SnapshotError,
    Stats,
)

SYSTEM: Message = {
    "role": "system",
    "content": "You are the help desk of a bookshop. Answer briefly and politely.",
}


class Question(BaseModel):
    text: str = Field(max_length=20_000)
    seed: int | None = Field(None, ge=0, lt=2**53)
    max_tokens: int = Field(200, ge=1, le=1000)

    def messages(self) -> list[Message]:
        return [SYSTEM, {"role": "user", "content": self.text}]


class Ticket(BaseModel):
    topic: Literal["order", "refund", "other"]
    urgent: bool


@dataclass
class Desk:
    model: AsyncModel
    system: Snapshot


async def warm_start(model: AsyncModel, path: str) -> Snapshot:
    """The system prompt's snapshot: from the file if that is still right, and else made anew."""
    try:
        saved = await asyncio.to_thread(Snapshot.load, path)
        current = await model.prefill([SYSTEM], snapshot=saved)
        if current.tokens == saved.tokens:
            return saved
    except SnapshotError as error:
        logging.getLogger(__name__).info("reading the system prompt anew: %s", error)
        current = await model.prefill([SYSTEM])
    await asyncio.to_thread(current.save, path)
    return current


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    """Runs in each worker, after any fork."""
    source = os.environ.get("MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
    kv_memory = int(os.environ.get("KV_MEMORY", 512 << 20))
    async with await AsyncModel.load(source, quantize="q8_0", kv_memory=kv_memory) as model:
        system = await warm_start(model, os.environ.get("SNAPSHOT", "system.snapshot"))
        app.state.desk = Desk(model, system)
        yield


async def get_desk(request: Request) -> Desk:
    desk: Desk = request.app.state.desk
    return desk


app = FastAPI(lifespan=lifespan)
TheDesk = Annotated[Desk, Depends(get_desk)]
STATUS = {ContextLengthError: 400, OverloadedError: 429, OutputError: 502}


async def refuse(request: Request, error: Exception) -> JSONResponse:
    status = next(status for kind, status in STATUS.items() if isinstance(error, kind))
    return JSONResponse({"detail": str(error)}, status)


for kind in STATUS:
    app.add_exception_handler(kind, refuse)


@app.post("/answer")
async def answer(question: Question, desk: TheDesk) -> StreamingResponse:
    # Starting it here lets an error become a status, before the response has begun.
    stream = await desk.model.stream(
        question.messages(),
        snapshot=desk.system,
        seed=question.seed,
        max_tokens=question.max_tokens,
    ).start()

    async def texts() -> AsyncIterator[str]:
        # When the client disconnects, the stream is closed or dropped, and the work stops.
        async with stream:
            async for chunk in stream:
                yield chunk.text

    return StreamingResponse(texts(), media_type="text/plain")


@app.post("/ticket")
async def ticket(question: Question, desk: TheDesk) -> Ticket:
    reply = await desk.model.generate(
        question.messages(), response_format=Ticket, snapshot=desk.system, temperature=0
    )
    return reply.parsed


@app.get("/stats")
async def stats(desk: TheDesk) -> Stats:
    return desk.model.stats()
