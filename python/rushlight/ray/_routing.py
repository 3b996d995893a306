"""Sends prompts that begin alike to the same replica, whose prefix cache has their start."""

import hashlib
import json
import random
from itertools import filterfalse

from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica

from .._work.json_size import MAX_NODES
from ..server._anthropic_input import is_billing_header

PREFIX_CHARACTERS = 256
PREFIX_TOKENS = 64
# The first of these that isn't empty begins a request's prompt.
_PROMPT_PARAMETERS = ("system", "instructions", "messages", "input_prefix", "prompt", "input")


def prefix(prompt: object) -> str | None:
    """Returns a prompt's routing key: its start, or for a chat that of its first message."""
    match prompt:
        case str():
            return prompt[:PREFIX_CHARACTERS]
        case [{"content": [{"text": str(text)}, *_]} | {"content": str(text)}, *_]:
            return prefix(text)
        case [str() | [*_] as first, *_]:
            return prefix(first)
        case [*tokens]:
            return repr(tokens[:PREFIX_TOKENS])
    return None


def prefix_of_body(body: bytes) -> str | None:
    """Returns the routing key of an HTTP body, or `None` for a bad one, which a replica refuses."""
    # Parsing so many arrays and objects would stall the event loop.
    if body.count(b"[") + body.count(b"{") > MAX_NODES:
        return None
    try:
        if not isinstance(parameters := json.loads(body), dict):
            return None
        if isinstance(blocks := parameters.get("system"), list):
            first = next(filterfalse(is_billing_header, blocks), None)
            parameters["system"] = first.get("text") if isinstance(first, dict) else None
        return prefix(next(filter(None, map(parameters.get, _PROMPT_PARAMETERS)), None))
    except (ValueError, RecursionError):
        return None


class PrefixRouter(RequestRouter):
    """Ranks the replicas by a hash of each with the prefix, which is a request's first argument.

    A request goes to the first that has room, and a replica that comes or goes moves only its own
    share of the prefixes.
    """

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        key = None
        if pending_request:
            pending_request.routing_context.should_backoff = True
            key = pending_request.args[0]
        key = random.random() if key is None else key

        def rank(replica: RunningReplica) -> bytes:
            return hashlib.sha256(ascii((replica.replica_id.unique_id, key)).encode()).digest()

        return [[replica] for replica in sorted(candidate_replicas, key=rank)]
