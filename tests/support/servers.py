"""Runs an ASGI app on loopback, in a thread."""

import json
import socket
import sys
import threading
from contextlib import contextmanager

import httpx
import uvicorn


@contextmanager
def serving(app):
    """Gives a client of the app."""
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread.start()
        try:
            with httpx.Client(base_url=address, timeout=60, trust_env=False) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


def keep_to_loopback():
    """Makes this process refuse to look up or reach any other host, as a client's library might."""

    def check(event, arguments):
        if event == "socket.getaddrinfo":
            host = arguments[0]
        elif event == "socket.connect" and isinstance(arguments[1], tuple):
            host = arguments[1][0]
        else:
            return
        if host not in ("127.0.0.1", b"127.0.0.1"):
            raise ConnectionRefusedError(f"{host} is not loopback")

    sys.addaudithook(check)


def events(response):
    frames = [frame.removeprefix("data: ") for frame in response.text.split("\n\n")[:-1]]
    return [frame if frame == "[DONE]" else json.loads(frame) for frame in frames]


def named_events(response):
    """Returns the data of events that are each named after their type."""
    frames = [frame.split("\n") for frame in response.text.split("\n\n")[:-1]]
    found = [json.loads(data.removeprefix("data: ")) for _, data in frames]
    assert [name for name, _ in frames] == [f"event: {event['type']}" for event in found]
    return found
