"""A UCXX client and an echo server in two processes. It checks every byte of each kind of message, and the server's death."""

from __future__ import annotations

import asyncio
import importlib
import multiprocessing
from multiprocessing.connection import Connection
from typing import Any

import libraries

numpy: Any = importlib.import_module("numpy")
ucxx: Any = importlib.import_module("ucxx")

SIZES = [1, 1000, 8191, 8192, 100_000, 8 << 20]


async def echo(peer: Any) -> None:
    for size in SIZES:
        room = numpy.empty(size, "u1")
        await peer.recv(room)
        await peer.send(room)
        await peer.am_send(await peer.am_recv())
        await peer.send_obj(await peer.recv_obj())
    await peer.send_multi(await peer.recv_multi())
    await asyncio.Event().wait()


def serve(pipe: Connection) -> None:
    async def listen() -> None:
        listener = ucxx.create_listener(echo)
        pipe.send(listener.port)
        await asyncio.Event().wait()

    asyncio.run(listen())


async def call() -> None:
    processes = multiprocessing.get_context("spawn")
    pipe, theirs = processes.Pipe()
    server = processes.Process(target=serve, args=(theirs,), daemon=True)
    server.start()
    theirs.close()
    peer = await ucxx.create_endpoint("127.0.0.1", pipe.recv())
    messages = [numpy.random.default_rng(size).integers(256, size=size, dtype="u1") for size in SIZES]
    for sent in messages:
        room = numpy.empty_like(sent)
        await peer.send(sent)
        await peer.recv(room)
        assert bytes(room) == bytes(sent), f"a tagged message of {len(sent)} bytes differs"
        await peer.am_send(sent)
        assert bytes(await peer.am_recv()) == bytes(sent), f"an active message of {len(sent)} bytes differs"
        await peer.send_obj(sent)
        assert bytes(await peer.recv_obj()) == bytes(sent), f"an object of {len(sent)} bytes differs"
    await peer.send_multi(messages)
    assert list(map(bytes, await peer.recv_multi())) == list(map(bytes, messages)), "a list of buffers differs"
    assert server.pid
    libraries.check(server.pid)
    libraries.check()

    waiting = asyncio.ensure_future(peer.recv(numpy.empty(1, "u1")))
    await asyncio.sleep(0)
    server.kill()
    (outcome,) = await asyncio.gather(waiting, return_exceptions=True)
    assert isinstance(outcome, ucxx.exceptions.UCXError), f"a receive from a dead server gives {outcome!r}"
    print("checks passed")


if __name__ == "__main__":
    asyncio.run(call())
