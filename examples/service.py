"""A bookshop's support desk on FastAPI, with what it takes to run in production.

pip install fastapi uvicorn prometheus-client opentelemetry-api
uvicorn --app-dir examples service:app
curl -N localhost:8000/answer -H 'x-customer: ada' --json '{"text": "Where is my book?"}'

To export its spans, start it under `opentelemetry-instrument`.
"""

import asyncio
import logging
import os
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Annotated, Literal

from fastapi import Body, Depends, FastAPI, Header, HTTPException, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from opentelemetry import trace
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel, Field

from rushlight import (
    AsyncModel,
    ContextLengthError,
    Message,
    OutputError,
    OverloadedError,
    Reply,
    Snapshot,
    SnapshotError,
    Stats,
)
from rushlight.asgi import CancelOnDisconnect
from rushlight.metrics import Collector

SYSTEM: Message = {
    "role": "system",
    "content": "You are the help desk of a bookshop. Answer briefly and politely.",
}
TIMEOUT = 120.0
STATUS = {
    ContextLengthError: 400,
    ValueError: 400,  # Some chat templates refuse a history whose roles don't alternate.
    OverloadedError: 429,
    OutputError: 502,
    TimeoutError: 504,
}

log, tracer = logging.getLogger("desk"), trace.get_tracer("desk")
customer = ContextVar("customer", default="anonymous")


class Turn(BaseModel):
    role: Literal["user", "assistant"]
    content: str = Field(max_length=20_000)


class Question(BaseModel):
    text: str = Field(max_length=20_000)
    history: list[Turn] = Field(default=[], max_length=100)
    seed: int | None = Field(None, ge=0, lt=2**53)
    max_tokens: int = Field(200, ge=1, le=1000)

    def messages(self) -> list[Message]:
        history = (turn.model_dump() for turn in self.history)
        return [SYSTEM, *history, {"role": "user", "content": self.text}]


class Ticket(BaseModel):
    topic: Literal["order", "refund", "other"]
    urgent: bool


class Billing(logging.Handler):
    """Adds up each customer's tokens. Every request has one log record, however it ends."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens = Counter[str]()

    def emit(self, record: logging.LogRecord) -> None:
        fields = vars(record)
        self.tokens[customer.get()] += fields["prompt_tokens"] + fields["completion_tokens"]


@dataclass
class Desk:
    model: AsyncModel
    system: Snapshot


async def load_model() -> AsyncModel:
    source = os.environ.get("MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
    kv_memory = int(os.environ.get("KV_MEMORY", 512 << 20))
    return await AsyncModel.load(source, quantize="q8_0", kv_memory=kv_memory)


async def warm_start(model: AsyncModel, path: str) -> Snapshot:
    """Returns the system prompt's snapshot, from the file if that is still right."""
    try:
        saved = await asyncio.to_thread(Snapshot.load, path)
        current = await model.prefill([SYSTEM], snapshot=saved)
        if current.tokens == saved.tokens:
            return saved
    except SnapshotError as error:
        log.info("reading the system prompt anew: %s", error)
        current = await model.prefill([SYSTEM])
    await asyncio.to_thread(current.save, path)
    return current


async def open_desk() -> Desk | None:
    try:
        model = await load_model()
        return Desk(model, await warm_start(model, os.environ.get("SNAPSHOT", "system.snapshot")))
    except Exception:
        log.exception("the desk can't open")
        return None


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    """Runs in each worker. The model loads in the background, so the port answers at once."""
    logging.basicConfig(level="INFO", format="%(asctime)s %(levelname)s %(name)s %(message)s")
    requests, app.state.billing = logging.getLogger("rushlight.requests"), Billing()
    requests.setLevel("INFO")  # Billing needs these records, whatever else is logged.
    requests.addHandler(app.state.billing)
    app.state.opening = opening = asyncio.create_task(open_desk())
    yield
    if not opening.cancel() and (desk := opening.result()):
        await desk.model.aclose()
    requests.removeHandler(app.state.billing)


async def identify(x_customer: Annotated[str, Header(max_length=64)] = "anonymous") -> None:
    """Stands in for your own authentication."""
    customer.set(x_customer)


async def get_desk(request: Request) -> Desk:
    """Waits for the model. A client that gives up meanwhile mustn't cancel the load."""
    desk: Desk | None = await asyncio.shield(request.app.state.opening)
    if desk is None:
        raise HTTPException(503, "the desk can't open; the log has the cause")
    return desk


async def refuse(request: Request, error: Exception) -> JSONResponse:
    status = next(status for kind, status in STATUS.items() if isinstance(error, kind))
    return JSONResponse({"detail": str(error)}, status)


TheDesk = Annotated[Desk, Depends(get_desk)]
app = FastAPI(lifespan=lifespan, dependencies=[Depends(identify)])
app.add_middleware(CancelOnDisconnect)
for kind in STATUS:
    app.add_exception_handler(kind, refuse)


@app.post("/answer")
@tracer.start_as_current_span("answer")
async def answer(question: Question, desk: TheDesk) -> StreamingResponse:
    """Streams the next turn of a chat."""
    # Starting the stream here lets an error become a status, before the response has begun.
    stream = await desk.model.stream(
        question.messages(),
        snapshot=desk.system,
        truncation="auto",
        seed=question.seed,
        max_tokens=question.max_tokens,
        timeout=TIMEOUT,
    ).start()

    async def texts() -> AsyncIterator[str]:
        try:
            async with stream:
                async for chunk in stream:
                    yield chunk.text
        except TimeoutError:
            yield "\n[The answer took too long.]"

    headers = {"x-request-id": stream.request_id}
    return StreamingResponse(texts(), media_type="text/plain", headers=headers)


@app.post("/ticket")
@tracer.start_as_current_span("ticket")
async def ticket(question: Question, desk: TheDesk, response: Response) -> Ticket:
    """Files one message as a ticket."""
    reply = await desk.model.generate(
        question.messages(),
        response_format=Ticket,
        snapshot=desk.system,
        temperature=0,
        timeout=TIMEOUT,
    )
    response.headers["x-request-id"] = reply.request_id
    return reply.parsed


@app.post("/tickets")
@tracer.start_as_current_span("tickets")
async def tickets(
    questions: Annotated[list[Question], Body(max_length=10_000)], desk: TheDesk
) -> list[Ticket | None]:
    """Files a backlog, with null for a message that failed. Chats go ahead of its rows."""
    replies = desk.model.generate_many(
        (question.messages() for question in questions),
        response_format=Ticket,
        snapshot=desk.system,
        temperature=0,
        return_exceptions=True,
        progress=False,
    )
    return [it.parsed if isinstance(it, Reply) and it.complete else None async for it in replies]


@app.get("/bill")
async def bill(request: Request) -> dict[str, int]:
    return {"tokens": request.app.state.billing.tokens[customer.get()]}


@app.get("/live")
async def live(request: Request) -> None:
    """Liveness: fails only if the load has failed, so that the process gets restarted."""
    if request.app.state.opening.done():
        await get_desk(request)


@app.get("/health")
async def health(request: Request) -> None:
    """Readiness: fails until the model can answer."""
    if not request.app.state.opening.done():
        raise HTTPException(503, "the model is loading")
    await get_desk(request)


@app.get("/metrics")
async def metrics(desk: TheDesk) -> Response:
    return Response(generate_latest(Collector(desk.model)), media_type=CONTENT_TYPE_LATEST)


@app.get("/stats")
async def stats(desk: TheDesk) -> Stats:
    return desk.model.stats()
