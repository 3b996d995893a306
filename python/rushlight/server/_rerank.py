"""The route for reranking, whose request and response have both Cohere's and Jina's fields."""

import secrets
from itertools import starmap
from typing import Any

from starlette.responses import Response

from .. import Ranked, _checks
from .._generate import reranking
from .._generate.waiting import arun
from .._monitor.record import RequestRecord
from ._call import Call
from ._chat import unsupported
from ._embeddings import MAX_TEXTS, TOKEN_BYTES, take_truncate
from ._responses import as_json_in_pieces, dump


async def rerank(call: Call) -> Response:
    query = _checks.instance("query", call.require("query"), str)
    given = _checks.instance("documents", call.require("documents"), list)
    if not 1 <= len(given) <= MAX_TEXTS:
        raise ValueError(f"documents has {len(given)} items, but must have from 1 to {MAX_TEXTS}")
    if call.take("rank_fields", list, ["text"]) != ["text"]:
        raise unsupported('rank_fields is other than ["text"]', "rank_fields")
    documents = list(starmap(_text, enumerate(given)))
    # Jina's clients count on the documents, and Cohere's don't mind them.
    with_documents = call.take("return_documents", bool, True)
    options: Any = {
        "top_n": call.take_count("top_n", 1, 2**31),
        "truncate": take_truncate(call),
        "instruction": call.take("instruction", str, "") or None,
        "timeout": call.limits.seconds,
        "request_id": call.request_id,
    }
    call.finish()
    _account_for_pairs(call, len(query) + len(options["instruction"] or ""), documents)

    # `AsyncModel.rerank` does the same, but keeps the usage to itself.
    model = call.model._loaded
    with RequestRecord(model.totals, "rerank", options) as record:
        ranking = reranking.rerank(model, query, documents, options)
        ranked = await arun(ranking, (query, documents), record)
    tokens = record.measure()[0].prompt_tokens

    def entry(place: int, result: Ranked) -> str:
        shown = {"document": {"text": documents[result.index]}} if with_documents else {}
        return "," * (place > 0) + dump(
            {"index": result.index, "relevance_score": result.score, **shown}
        )

    head = {
        "id": f"rerank-{secrets.token_hex(12)}",
        "object": "list",
        "model": call.service.name,
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        "meta": {"tokens": {"input_tokens": tokens}},
    }
    start = f'{dump(head)[:-1]},"results":['
    return as_json_in_pieces(start, starmap(entry, enumerate(ranked)), "]}")


def _text(index: int, document: object) -> str:
    match document:
        case str(text) | {"text": str(text)}:
            return text
    raise ValueError(f'documents[{index}] must be a string, or an object with a "text"')


def _account_for_pairs(call: Call, query_length: int, documents: list[str]) -> None:
    """Each pair repeats the query, so a small body could otherwise expand to gigabytes of ids."""
    context, limit = call.model.info.context_length, call.limits.body_bytes
    characters = sum(min(query_length + len(document), context) for document in documents)
    if characters > limit:
        raise ValueError(
            f"the documents, each with the query, are beyond the limit of {limit} characters; "
            "send fewer at a time"
        )
    call.allowance.add(TOKEN_BYTES * characters)
