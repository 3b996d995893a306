"""A stream's events are joined into few writes, without holding back the first or the last."""

import asyncio

import pytest

from rushlight.server import _pacing


def test_the_first_writes_go_out_alone_and_the_rest_together(monkeypatch):
    monkeypatch.setattr(_pacing, "_INTERVAL_SECONDS", 3600)

    async def main():
        writer, sent = _pacing.PacedWriter(), []

        async def send(message):
            sent.append((message["body"], message.get("more_body", False)))

        with writer.sending_to(send):
            for piece in (b"role", b"first", b"a", b"b", bytes(20_000), b"c"):
                await writer.write(piece)
                for _ in range(5):
                    await asyncio.sleep(0)
            await writer.finish(b"end")
        return sent

    bodies = [b"role", b"first", b"ab" + bytes(20_000)]
    assert asyncio.run(main()) == [*((it, True) for it in bodies), (b"cend", False)]


def test_a_failed_write_reaches_the_producer():
    async def send(message):
        raise ConnectionResetError

    async def main():
        with (writer := _pacing.PacedWriter()).sending_to(send):
            for _ in range(9):
                await writer.write(b"a")
                await asyncio.sleep(0)

    with pytest.raises(ConnectionResetError):
        asyncio.run(main())
