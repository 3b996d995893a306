"""Resolves `item_reference`s, by which some clients send a stored response's items back.

An item's id has its response's id in it, so the store needs no index of items.
"""

import re

from ... import _checks
from .._body import parse_stored
from .._call import Call
from .._errors import HttpError
from .._responses import Json

_ITEM_ID = re.compile(r"[a-z]{2,3}_[0-9a-f]{34,40}")
_MOST_REFERENCES = 4096


def item_id(prefix: str, response_id: str, index: int) -> str:
    return f"{prefix}_{response_id.removeprefix('resp_')}{index:02x}"


async def resolved(call: Call, given: object) -> object:
    """Returns the input, with each reference replaced by its item."""
    items = given if isinstance(given, list) else []
    names = await call.off_loop(lambda: _referenced(items), items) if items else {}
    if not names:
        return given
    responses = dict.fromkeys(f"resp_{name.partition('_')[2][:32]}" for name in names.values())
    outputs = [call.models.store.get(call.owner, it, "item_reference").output for it in responses]
    if sum(map(len, outputs)) > (limit := call.limits.body_bytes):
        message = f"the referenced items are beyond the limit of {limit} bytes"
        raise HttpError(413, message, code="body_too_large")
    joined = ",".join(filter(None, (output[1:-1] for output in outputs)))
    stored: dict[str, Json] = {
        item["id"]: item for item in await parse_stored(f"[{joined}]", call.allowance)
    }
    items = items.copy()
    for index, name in names.items():
        # Taking it out keeps a small request from expanding to many copies of a large item.
        if (item := stored.pop(name, None)) is None:
            raise ValueError(f"the item {name} doesn't exist, or is referenced twice")
        items[index] = item
    return items


def _referenced(items: list[object]) -> dict[int, str]:
    """Returns the id that each reference names, by its place in the input."""
    names = {}
    for index, item in enumerate(items):
        match item:
            case dict({"id": name}) if _is_reference(item):
                if not (isinstance(name, str) and _ITEM_ID.fullmatch(name)):
                    raise ValueError(
                        f"input[{index}] is an 'item_reference' to {_checks.shown(name)}, which "
                        "is no id of this server's"
                    )
                names[index] = name
    if len(names) > _MOST_REFERENCES:
        raise ValueError(f"input may have at most {_MOST_REFERENCES} references")
    return names


def _is_reference(item: Json) -> bool:
    """A reference may leave out its type. So may a message, but that has a role."""
    return item.get("type") == "item_reference" or not (item.get("type") or "role" in item)
