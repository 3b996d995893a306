"""The models of one app, by name, and what they share."""

from collections.abc import Iterator, Sequence

from ._errors import HttpError
from ._service import Limits, Service
from ._store import ResponseStore


class Models:
    """One model answers to any name. Of several, a request names one, or gets the first."""

    def __init__(self, services: Sequence[Service], limits: Limits) -> None:
        self._services = {service.name: service for service in services}
        self.first = services[0]
        self.store = ResponseStore(limits.store_bytes)

    def __iter__(self) -> Iterator[Service]:
        return iter(self._services.values())

    @property
    def is_loading(self) -> bool:
        return any(service.is_loading for service in self)

    def named(self, name: object) -> Service:
        if name is None or len(self._services) == 1:
            return self.first
        if isinstance(name, str) and name in self._services:
            return self._services[name]
        shown = repr(name[:80]) if isinstance(name, str) else "that"
        message = f"no model is named {shown}; there are {', '.join(self._services)}"
        raise HttpError(404, message, param="model", code="model_not_found")
