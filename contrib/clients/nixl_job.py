"""A NIXL initiator and target in two processes, used as an inference server moves its cache of keys and values.

`check` proves the bytes of each feature. `time` prints the median milliseconds of 1,000 scattered transfers of 64 KiB.
"""

from __future__ import annotations

import argparse
import ctypes
import importlib
import multiprocessing
import os
import random
import signal
import statistics
import subprocess
import sys
import time
import traceback
import zlib
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any

import libraries

numpy: Any = importlib.import_module("numpy")
nixl: Any = importlib.import_module("nixl")

BLOCK = 64 << 10
REGIONS = 4
Place = tuple[int, int, int]


class Memory:
    """A region on the host or the first GPU."""

    def __init__(self, kind: str, size: int) -> None:
        self.size, self.host = size, numpy.zeros(size, "u1")
        self.address: int = self.host.ctypes.data
        self.cuda = ctypes.CDLL("libcuda.so.1") if kind == "VRAM" else None
        if self.cuda:
            context, pointer = ctypes.c_void_p(), ctypes.c_uint64()
            assert not self.cuda.cuInit(0) and not self.cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
            assert not self.cuda.cuCtxSetCurrent(context)
            assert not self.cuda.cuMemAlloc_v2(ctypes.byref(pointer), ctypes.c_size_t(size))
            self.address = pointer.value

    def copy(self, to: int, source: int) -> None:
        if self.cuda:
            assert not self.cuda.cuMemcpy(*map(ctypes.c_uint64, (to, source, self.size)))
            assert not self.cuda.cuCtxSynchronize()

    def fill(self, seed: int) -> None:
        self.host.view("u8")[:] = numpy.random.default_rng(seed).integers(2**63, size=self.size // 8)
        self.copy(self.address, self.host.ctypes.data)

    def read(self, places: Sequence[Place]) -> dict[int, int]:
        """A checksum of each of the places that lie here, by its address."""
        self.copy(self.host.ctypes.data, self.address)
        here = [(at - self.address, size) for at, size, _ in places if 0 <= at - self.address < self.size]
        return {self.address + at: zlib.crc32(self.host[at : at + size]) for at, size in here}


class Side:
    """An agent with registered regions."""

    def __init__(self, name: str, options: argparse.Namespace) -> None:
        self.kind: str = options.memory
        self.regions = [Memory(self.kind, options.blocks * 2 * BLOCK // REGIONS) for _ in range(REGIONS)]
        config = nixl.nixl_agent_config(enable_prog_thread=options.progress != "none", num_threads=options.pool)
        self.agent = nixl.nixl_agent(name, config)
        self.registered = [self.agent.register_memory([(it.address, it.size, 0, "")], self.kind) for it in self.regions]
        self.heard: list[bytes] = []
        libraries.check()

    def fill(self, seed: int) -> None:
        for place, region in enumerate(self.regions):
            region.fill(seed * REGIONS + place)

    def places(self, sizes: Sequence[int], seed: int) -> list[Place]:
        """Every other block, in random order, so that NIXL can merge none."""
        starts = [it.address + at for it in self.regions for at in range(0, it.size, 2 * BLOCK)]
        random.Random(seed).shuffle(starts)
        return [(start, size, 0) for start, size in zip(starts, sizes)]

    def sums(self, places: Sequence[Place]) -> list[int]:
        found = {at: total for region in self.regions for at, total in region.read(places).items()}
        return [found[at] for at, _, _ in places]

    def metadata(self) -> bytes:
        return bytes(self.agent.get_agent_metadata())

    def deregister(self, region: int) -> None:
        self.agent.deregister_memory(self.registered[region])

    def poll(self) -> None:
        self.heard += self.agent.get_new_notifs().get("initiator", [])

    def hear(self, count: int) -> list[bytes]:
        while len(self.heard) < count:
            self.poll()
        heard, self.heard = self.heard, []
        return heard


def leave(body: Callable[[], None]) -> None:
    """NIXL crashes in Python's own teardown, on UCX too."""
    status = 0
    try:
        body()
    except BaseException:
        traceback.print_exc()
        status = 1
    sys.stdout.flush()
    os._exit(status)


def serve(pipe: Connection, options: argparse.Namespace) -> None:
    def loop() -> None:
        side = Side("target", options)
        while True:
            # With a progress thread, this one sleeps as a server's does while its GPU computes.
            while not pipe.poll(0 if options.progress == "none" else None):
                side.poll()
            name, arguments = pipe.recv()
            pipe.send(getattr(side, name)(*arguments))

    leave(loop)


class Target:
    """The other side, in its own process."""

    def __init__(self, initiator: Side, options: argparse.Namespace) -> None:
        processes = multiprocessing.get_context("spawn")
        self.pipe, theirs = processes.Pipe()
        self.process = processes.Process(target=serve, args=(theirs, options))
        self.process.start()
        theirs.close()
        self.initiator, self.agent = initiator, initiator.agent
        self.agent.add_remote_agent(self.call("metadata"))

    def call(self, name: str, *arguments: object) -> Any:
        self.pipe.send((name, arguments))
        return self.pipe.recv()

    def prepare(self, operation: str, ours: list[Place], theirs: list[Place], notice: bytes = b"") -> Any:
        lists = [self.agent.get_xfer_descs(places, self.initiator.kind) for places in (ours, theirs)]
        return self.agent.initialize_xfer(operation, *lists, "target", notice)

    def finish(self, transfer: Any, state: str) -> None:
        while state == "PROC":
            state = self.agent.check_xfer_state(transfer)
        assert state == "DONE", state

    def move(self, operation: str, sizes: list[int], seed: int) -> None:
        """One checked transfer, whose notification must find its bytes in place."""
        self.initiator.fill(seed)
        self.call("fill", seed + 1)
        ours, theirs = self.initiator.places(sizes, seed), self.call("places", sizes, seed + 1)
        expected = self.call("sums", theirs) if operation == "READ" else self.initiator.sums(ours)
        transfer = self.prepare(operation, ours, theirs, b"moved")
        self.agent.estimate_xfer_cost(transfer)
        self.finish(transfer, self.agent.transfer(transfer))
        assert self.call("hear", 1) == [b"moved"]
        assert self.initiator.sums(ours) == self.call("sums", theirs) == expected, f"{operation} moved wrong bytes"
        transfer.release()

    def fails(self, transfer: Any, midway: Callable[[], None] = lambda: None) -> bool:
        """Whether a transfer ends with one of NIXL's errors."""
        try:
            state = self.agent.transfer(transfer)
            midway()
            self.finish(transfer, state)
        except (nixl.nixlRemoteDisconnectError, nixl.nixlBackendError, nixl.nixlInvalidParamError, nixl.nixlNotFoundError):
            return True
        return False

    def kill(self) -> None:
        self.process.kill()
        self.process.join()


def check(side: Side, options: argparse.Namespace) -> None:
    target = Target(side, options)
    sizes = [random.Random(at).choice([1, 8, 1000, 4096, BLOCK - 1, BLOCK, 2 * BLOCK]) for at in range(options.blocks)]
    for seed, operation in enumerate(["READ", "WRITE", "READ", "WRITE"]):
        target.move(operation, sizes, 10 * seed)
    notices = [bytes([at % 256]) * size for at, size in enumerate([1, 100, 9000, 1 << 20] + [20] * 200)]
    for notice in notices:
        side.agent.send_notif("target", notice)
    target.pipe.send(("hear", (len(notices),)))
    while not target.pipe.poll():
        side.poll()
    assert target.pipe.recv() == notices, "the notifications differ"

    # A stopped target answers nothing, so it dies with a write on its way.
    transfer = target.prepare("WRITE", side.places(sizes, 1), target.call("places", sizes, 2))
    assert target.process.pid
    os.kill(target.process.pid, signal.SIGSTOP)
    os.waitid(os.P_PID, target.process.pid, os.WSTOPPED)
    has_failed = target.fails(transfer, target.kill)
    target.kill()
    # A device may have done the write without the target.
    assert has_failed or any(target.fails(transfer) for _ in range(1000)), "writes to a dead peer succeed"
    transfer.release()
    if side.agent.check_remote_metadata("target"):
        side.agent.remove_remote_agent("target")
    target = Target(side, options)
    for operation in ["READ", "WRITE"]:
        target.move(operation, sizes, 50)

    if options.stale:
        sizes = [BLOCK] * options.blocks
        ours, theirs = side.places(sizes, 1), sorted(target.call("places", sizes, 2))
        transfer = target.prepare("READ", ours, theirs)
        target.call("deregister", 1)
        assert target.fails(transfer), "a read of memory that is no longer registered succeeds"
    target.kill()
    print("checks passed")


def measure(side: Side, options: argparse.Namespace) -> None:
    target, sizes = Target(side, options), [BLOCK] * options.blocks
    times: list[float] = []
    target.move(options.operation, sizes, 1)
    transfer = target.prepare(options.operation, side.places(sizes, 1), target.call("places", sizes, 2))
    crowd = [subprocess.Popen(["sh", "-c", "while :; do :; done"]) for _ in range(options.crowd)]
    end = time.monotonic() + options.seconds
    while len(times) < 3 or time.monotonic() < end:
        start = time.perf_counter()
        target.finish(transfer, side.agent.transfer(transfer))
        times.append(time.perf_counter() - start)
    for process in crowd:
        process.kill()
    target.kill()
    print(f"{statistics.median(times) * 1e3:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["check", "time"])
    parser.add_argument("--memory", choices=["DRAM", "VRAM"], default="DRAM")
    parser.add_argument("--progress", choices=["thread", "none"], default="thread")
    parser.add_argument("--pool", type=int, default=0, help="threads of NIXL's that post transfers")
    parser.add_argument("--blocks", type=int, default=1000)
    parser.add_argument("--stale", action="store_true", help="also check that a deregistered region is refused")
    parser.add_argument("--operation", choices=["READ", "WRITE"], default="READ")
    parser.add_argument("--crowd", type=int, default=0, help="other processes that compute meanwhile")
    parser.add_argument("--seconds", type=float, default=1)
    options = parser.parse_args()
    leave(lambda: (check if options.task == "check" else measure)(Side("initiator", options), options))


if __name__ == "__main__":
    main()
