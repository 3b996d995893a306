"""Answers questions from your documents with three models in one process, and no PyTorch.

An embedder finds candidates, a reranker picks the best, and a chat model answers in a schema.

    pip install fastapi uvicorn
    uvicorn search_service:app --app-dir examples
    curl localhost:8000/documents --json '{"texts": ["We open at nine.", "Dogs are welcome."]}'
    curl localhost:8000/ask --json '{"text": "When do you open?"}'
"""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Annotated

import numpy as np
from fastapi import Depends, FastAPI, HTTPException, Request
from fastapi.responses import JSONResponse
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from rushlight import AsyncModel, ContextLengthError, OverloadedError
from rushlight.asgi import CancelOnDisconnect

EMBEDDER = os.environ.get("EMBEDDER", "sentence-transformers/all-MiniLM-L6-v2")
RERANKER = os.environ.get("RERANKER", "cross-encoder/ms-marco-MiniLM-L6-v2")
WRITER = os.environ.get("WRITER", "HuggingFaceTB/SmolLM2-360M-Instruct")
# A reranker reads the question with each document, so it is slower and better than the embedder.
CANDIDATES, SOURCES = 20, 3


class Documents(BaseModel):
    texts: list[str] = Field(max_length=10_000)


class Question(BaseModel):
    text: str = Field(max_length=500)


class Answer(BaseModel):
    """What the chat model writes."""

    answer: str = Field(max_length=300)
    is_in_the_sources: bool


class Result(Answer):
    sources: list[str]


@dataclass
class Library:
    embedder: AsyncModel
    reranker: AsyncModel
    writer: AsyncModel
    texts: list[str] = field(default_factory=list)
    vectors: NDArray[np.float32] | None = None

    async def add(self, texts: list[str]) -> None:
        new = await self.embedder.embed(texts, prompt_name="document", normalize=True)
        self.vectors = new if self.vectors is None else np.concatenate([self.vectors, new])
        self.texts += texts

    async def search(self, question: str) -> list[str]:
        """Returns the best documents, best first."""
        query = await self.embedder.embed(question, prompt_name="query", normalize=True)
        if self.vectors is None:
            return []
        nearest = np.argsort(self.vectors @ -query)[:CANDIDATES]
        candidates = [self.texts[index] for index in nearest]
        ranked = await self.reranker.rerank(question, candidates, top_n=SOURCES, truncate=True)
        return [candidates[each.index] for each in ranked]

    async def answer(self, question: str, sources: list[str]) -> Answer:
        reply = await self.writer.generate(
            [
                {"role": "system", "content": "Answer the question from the sources, briefly."},
                {"role": "user", "content": "\n\n".join([*sources, f"Question: {question}"])},
            ],
            response_format=Answer,
            describe_format=True,
            close_at_limit=True,
            max_tokens=120,
            temperature=0,
        )
        return reply.parsed


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    # Each model has a thread for every core. Idle threads sleep, so none needs fewer.
    async with (
        await AsyncModel.load(EMBEDDER, quantize="q8_0") as embedder,
        await AsyncModel.load(RERANKER, quantize="q8_0") as reranker,
        await AsyncModel.load(WRITER, quantize="q8_0") as writer,
    ):
        app.state.library = Library(embedder, reranker, writer)
        yield


def get_library(request: Request) -> Library:
    library: Library = request.app.state.library
    return library


app = FastAPI(lifespan=lifespan)
app.add_middleware(CancelOnDisconnect)
WithLibrary = Annotated[Library, Depends(get_library)]


@app.post("/documents")
async def add_documents(documents: Documents, library: WithLibrary) -> dict[str, int]:
    await library.add(documents.texts)
    return {"documents": len(library.texts)}


@app.post("/ask")
async def ask(question: Question, library: WithLibrary) -> Result:
    if not (sources := await library.search(question.text)):
        raise HTTPException(409, "there are no documents yet")
    answer = await library.answer(question.text, sources)
    return Result(**answer.model_dump(), sources=sources)


@app.exception_handler(ContextLengthError)
@app.exception_handler(OverloadedError)
async def refuse(request: Request, error: Exception) -> JSONResponse:
    return JSONResponse({"detail": str(error)}, 429 if isinstance(error, OverloadedError) else 413)
