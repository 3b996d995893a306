"""Runs an app as `rushlight serve` does: it listens, loads its models, and in the end drains."""

import asyncio
import gc
import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from types import FrameType

import uvicorn
from starlette.applications import Starlette

from ._middleware import SHUTDOWN
from ._models import Models

# How long a client has to take its error once the drain is over.
_LAST_SECONDS = 1
# How long a load has to stop. A download can't be cancelled, and would hold up Python's exit.
_STOP_LOAD_SECONDS = 3
# A load that takes no longer than this isn't announced.
_QUICK_LOAD_SECONDS = 1


class Server(uvicorn.Server):
    """uvicorn's server, which answers while the models load and ends if one can't be loaded."""

    def __init__(self, app: Starlette, drain_seconds: float, announce: Callable[[bool], None]):
        """`announce` is told whether the models are ready."""
        super().__init__(uvicorn.Config(app, lifespan="off", log_config=None, access_log=False))
        self._models: Models = app.state.models
        self._drain_seconds, self._announce = drain_seconds, announce
        self._failure: Exception | None = None
        self._was_interrupted = False

    def serve_until_stopped(self, listener: socket.socket) -> None:
        """Returns after a drain, or raises the error of a load."""
        # uvicorn raises the signal again once it has drained, and that is no failure.
        before = signal.signal(signal.SIGTERM, self.handle_exit)
        try:
            self.run([listener])
        finally:
            signal.signal(signal.SIGTERM, before)
            gc.unfreeze()
        if self._failure:
            raise self._failure

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._was_interrupted |= sig == signal.SIGINT
        super().handle_exit(sig, frame)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        self._loading = asyncio.create_task(self._load())
        await super().startup(sockets)

    async def _load(self) -> None:
        notice = asyncio.get_running_loop().call_later(_QUICK_LOAD_SECONDS, self._announce, False)
        try:
            for service in self._models:
                await service.start()
        except Exception as error:
            self._failure, self.should_exit = error, True
            return
        finally:
            notice.cancel()
        # A full garbage collection stalls the event loop, and needn't visit what start-up made.
        gc.freeze()
        self._announce(True)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        is_ready = self._loading.done() and not self._failure
        self._loading.cancel()
        await self._drain(sockets, self._drain_seconds if is_ready else 0)
        if self._models.is_loading and not self._failure:
            status = 130 if self._was_interrupted else 0
            timer = threading.Timer(_STOP_LOAD_SECONDS, os._exit, [status])
            timer.daemon = True
            timer.start()
        for service in self._models:
            await service.stop()

    async def _drain(self, sockets: list[socket.socket] | None, seconds: float) -> None:
        """Takes no new connection, and ends the requests that are left after so many seconds."""
        closing, deadline = (
            asyncio.create_task(super().shutdown(sockets)),
            time.monotonic() + seconds,
        )
        while not (await asyncio.wait([closing], timeout=0.05))[0]:
            if self.force_exit or time.monotonic() >= deadline:
                break
        requests = list(self.server_state.tasks)
        for task in requests:
            task.cancel(SHUTDOWN)
        await asyncio.wait([closing, *requests], timeout=_LAST_SECONDS)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await asyncio.wait([closing, *requests], timeout=_LAST_SECONDS)
