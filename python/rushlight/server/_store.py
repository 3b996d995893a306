"""Keeps recent responses in memory, for `previous_response_id`."""

from collections import OrderedDict
from dataclasses import dataclass

from ._errors import HttpError

# About what an entry takes besides its texts.
_ENTRY_BYTES = 512


@dataclass(frozen=True, slots=True)
class Stored:
    """All are JSON in ASCII, which the garbage collector needn't go through."""

    response: str
    messages: str
    """The whole conversation, up to and with this response, but for its `instructions`."""
    output: str
    """The response's own items."""

    @property
    def size(self) -> int:
        return len(self.response) + len(self.messages) + len(self.output) + _ENTRY_BYTES


class ResponseStore:
    """Forgets the least recently used beyond `limit` bytes. Each API key sees only its own."""

    def __init__(self, limit: int) -> None:
        self._limit, self._used = limit, 0
        self._entries: OrderedDict[tuple[bytes, str], Stored] = OrderedDict()
        self.refusal: str | None = None
        """If set, why this server stores nothing."""

    def put(self, owner: bytes, name: str, entry: Stored) -> None:
        if self.refusal or entry.size > self._limit:
            return
        self._entries[owner, name] = entry
        self._used += entry.size
        while self._used > self._limit:
            self._used -= self._entries.popitem(last=False)[1].size

    def get(self, owner: bytes, name: str, param: str | None = None) -> Stored:
        if self.refusal:
            message = f"{param or 'reading a response'} is not supported: {self.refusal}"
            raise HttpError(400, message, param=param, code="unsupported_parameter")
        if (owner, name) not in self._entries:
            message = (
                f"no response has the id {name[:80]!r}; only recent ones are kept, and none over "
                "a restart, so send the whole conversation as input"
            )
            code = "previous_response_not_found" if param == "previous_response_id" else "not_found"
            raise HttpError(404, message, param=param, code=code)
        self._entries.move_to_end((owner, name))
        return self._entries[owner, name]

    def delete(self, owner: bytes, name: str) -> None:
        self._used -= self.get(owner, name).size
        del self._entries[owner, name]
