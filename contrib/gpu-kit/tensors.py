"""Moves PyTorch's and CuPy's tensors between two processes, with each of their allocators.

Usage: tensors.py LIBUCP SECONDS JOBS [small]

The allocator "driver" is plain cuMemAlloc. It needs neither package, so the cases also run on the mock.
"""

from __future__ import annotations

import ctypes
import importlib
import importlib.util
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any, Callable, NamedTuple, Protocol

from ucp import Link

# Each allocator's name starts with its package. PyTorch's have their setting.
ALLOCATORS = {
    "driver": "",
    "torch": "backend:native",
    "torch-expandable": "expandable_segments:True",
    "torch-async": "backend:cudaMallocAsync",
    "cupy": "",
    "cupy-async": "",
    "cupy-managed": "",
}
# The first has IPC, and the second stages.
TRANSPORTS = ["all", "tcp"]
# Longer than two of PyTorch's expandable mappings, which have 20 MiB each.
LONG = (48 << 20) + 5
SMALL_LONG = (2 << 20) + 5
SKIPPED = 77


class Unavailable(Exception):
    """The host lacks what an allocator needs."""


class Buffer(NamedTuple):
    address: int
    holds: Callable[[bytes], bool]


class Memory(Protocol):
    def place(self, data: bytes) -> Buffer:
        """A copy of `data`, with no work pending on it. It lives as long as the result."""

    def trim(self) -> None:
        """Gives the memory of dropped buffers back to the driver."""


def on_host(data: bytes) -> Buffer:
    array = ctypes.create_string_buffer(data, len(data))
    return Buffer(ctypes.addressof(array), lambda wanted: array.raw == wanted)


class Driver:
    def __init__(self) -> None:
        self.library, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
        self.allocations: list[ctypes.c_void_p] = []
        self.must("cuInit", 0)
        self.must("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
        self.must("cuCtxSetCurrent", context)

    def must(self, name: str, *arguments: object) -> None:
        if status := getattr(self.library, name)(*arguments):
            raise RuntimeError(f"{name} gave {status}")

    def place(self, data: bytes) -> Buffer:
        pointer, length = ctypes.c_void_p(), ctypes.c_size_t(len(data))
        self.must("cuMemAlloc_v2", ctypes.byref(pointer), length)
        self.must("cuMemcpyHtoD_v2", pointer, data, length)
        self.must("cuStreamSynchronize", None)
        self.allocations.append(pointer)

        def holds(wanted: bytes) -> bool:
            copy = ctypes.create_string_buffer(length.value)
            self.must("cuMemcpyDtoH_v2", copy, pointer, length)
            return copy.raw == wanted

        return Buffer(pointer.value or 0, holds)

    def trim(self) -> None:
        while self.allocations:
            self.must("cuMemFree_v2", self.allocations.pop())


class Torch:
    def __init__(self, allocator: str) -> None:
        self.torch = torch = importlib.import_module("torch")
        print("version PyTorch", torch.__version__)
        if not torch.version.cuda or not torch.cuda.is_available():
            raise Unavailable("this PyTorch cannot use the GPU")
        first = self.upload(bytes(8))
        if torch.cuda.get_allocator_backend() == "cudaMallocAsync":
            found = "torch-async"
        else:
            found = "torch-expandable" if any(it.get("is_expandable") for it in torch.cuda.memory_snapshot()) else "torch"
        del first
        if found != allocator:
            raise Unavailable(f"PyTorch did not take {ALLOCATORS[allocator]}")

    def upload(self, data: bytes) -> Any:
        tensor = self.torch.frombuffer(bytearray(data), dtype=self.torch.uint8).cuda()
        self.torch.cuda.synchronize()
        return tensor

    def place(self, data: bytes) -> Buffer:
        tensor = self.upload(data)
        # A kernel compares them, as a kernel would be next to read what has arrived.
        return Buffer(tensor.data_ptr(), lambda wanted: bool(self.torch.equal(tensor, self.upload(wanted))))

    def trim(self) -> None:
        self.torch.cuda.synchronize()
        self.torch.cuda.empty_cache()


class Cupy:
    def __init__(self, allocator: str) -> None:
        self.cupy = cupy = importlib.import_module("cupy")
        self.numpy = importlib.import_module("numpy")
        print("version CuPy", cupy.__version__)
        if not cupy.cuda.is_available():
            raise Unavailable("this CuPy cannot use the GPU")
        if allocator == "cupy-async":
            self.pool = cupy.cuda.MemoryAsyncPool()
        elif allocator == "cupy-managed":
            self.pool = cupy.cuda.MemoryPool(cupy.cuda.malloc_managed)
        else:
            self.pool = cupy.get_default_memory_pool()
        cupy.cuda.set_allocator(self.pool.malloc)

    def place(self, data: bytes) -> Buffer:
        array = self.cupy.empty(len(data), dtype="uint8")
        array.set(self.numpy.frombuffer(data, dtype="uint8"))
        self.cupy.cuda.Device().synchronize()
        return Buffer(array.data.ptr, lambda wanted: bool(array.get().tobytes() == wanted))

    def trim(self) -> None:
        self.cupy.cuda.Device().synchronize()
        self.pool.free_all_blocks()


def open_memory(allocator: str) -> Memory:
    if allocator == "driver":
        return Driver()
    if allocator.startswith("torch"):
        return Torch(allocator)
    return Cupy(allocator)


class Rank:
    """One of the two processes. Both make the same calls, and so draw the same payloads. Rank 0 sends."""

    def __init__(self, number: int, link: Link, memory: Memory, long: int) -> None:
        self.sends, self.link, self.memory, self.long = number == 0, link, memory, long
        self.random = random.Random(1)

    def payload(self, length: int) -> bytes:
        # Its period is prime, so a misplaced range shows.
        block = self.random.randbytes(min(length, 100003))
        return (block * (length // len(block) + 1))[:length]

    def message(self, length: int, skip: int = 0, host_end: bool = False) -> bool:
        """Sends a buffer but for `skip` bytes at either end, which must stay as they are."""
        data, old = self.payload(length), self.payload(length)
        buffer = (on_host if host_end else self.memory.place)(data if self.sends else old)
        (self.link.send if self.sends else self.link.receive)(buffer.address + skip, length - 2 * skip)
        return buffer.holds(data if self.sends else old[:skip] + data[skip : length - skip] + old[length - skip :])

    def every_size_arrives(self) -> list[bool]:
        return [self.message(length) for length in (1, 8, 8192, 8193, 65536, (1 << 20) + 1, self.long)]

    def a_slice_arrives_and_spares_its_neighbours(self) -> list[bool]:
        return [self.message(length, skip=777) for length in (4000, 300000, self.long)]

    def either_end_may_be_on_the_host(self) -> list[bool]:
        return [self.message(length, host_end=self.sends == end) for end in (False, True) for length in (100, self.long)]

    def memory_may_be_freed_and_allocated_again(self) -> list[bool]:
        outcomes = []
        for _ in range(3):
            outcomes.append(self.message(self.long))
            self.memory.trim()
        return outcomes

    def a_tensor_can_be_read_and_written(self) -> list[bool]:
        remote, new, local = (self.payload(self.long) for _ in range(3))
        buffer, source = self.memory.place(local if self.sends else remote), self.memory.place(new)
        with self.link.expose(buffer.address, self.long) as (address, key):
            if self.sends:
                self.link.access("get", buffer.address, self.long, address, key)
                self.link.access("put", source.address, self.long, address, key)
        return [buffer.holds(remote if self.sends else new)]


CASES = [
    Rank.every_size_arrives,
    Rank.a_slice_arrives_and_spares_its_neighbours,
    Rank.either_end_may_be_on_the_host,
    Rank.memory_may_be_freed_and_allocated_again,
    Rank.a_tensor_can_be_read_and_written,
]


def play(number: int, descriptor: int, allocator: str, library: str, long: int) -> None:
    """Prints "right" or "wrong" for each case. Any other fault ends the process."""
    try:
        memory = open_memory(allocator)
    except Unavailable as why:
        print(why)
        sys.exit(SKIPPED)
    peer = Connection(descriptor)
    for transports in TRANSPORTS:
        os.environ["UCX_TLS"] = transports
        rank = Rank(number, Link(library, peer), memory, long)
        for case in CASES:
            outcomes = case(rank)
            print("right" if all(outcomes) else "wrong", f"{transports}::{case.__name__}", outcomes)
            rank.link.trade()
            memory.trim()
        rank.link.close()


def run_pair(allocator: str, library: str, long: int, end: float) -> tuple[list[int | None], list[str]]:
    """The ranks' exit statuses, which are None if they ran out of time, and the lines that they printed."""
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_ALLOC_CONF")}
    environment["PYTORCH_CUDA_ALLOC_CONF"] = ALLOCATORS[allocator]
    ranks, lines = [], []
    with tempfile.TemporaryFile() as first, tempfile.TemporaryFile() as second:
        for number, (own, log) in enumerate(zip(socket.socketpair(), (first, second))):
            with own:
                words = ["rank", str(number), str(own.fileno()), allocator, library, str(long)]
                command = [sys.executable, "-B", "-u", "-X", "faulthandler", __file__, *words]
                ranks.append(subprocess.Popen(command, env=environment, pass_fds=[own.fileno()], stdout=log, stderr=log))
        while time.monotonic() < end and None in [rank.poll() for rank in ranks]:
            if any(rank.returncode for rank in ranks):
                # The other may be waiting for it.
                end = min(end, time.monotonic() + 2)
            time.sleep(0.02)
        statuses = [rank.poll() for rank in ranks]
        for rank, log in zip(ranks, (first, second)):
            rank.kill()
            log.seek(0)
            lines += log.read().decode(errors="replace").splitlines()
    return statuses, lines


def judge(allocator: str, library: str, long: int, end: float) -> list[str]:
    """Lines for the log, one of which starts with ok, FAILED or skipped for each case."""
    names = [f"{transports}::{case.__name__}" for transports in TRANSPORTS for case in CASES]
    package = allocator.partition("-")[0]
    if package != "driver" and not importlib.util.find_spec(package):
        return [f"skipped {allocator}::{name}: {package} is not installed" for name in names]
    if time.monotonic() > end - 2:
        return [f"skipped {allocator}::{name}: no time was left for it" for name in names]
    statuses, lines = run_pair(allocator, library, long, end)
    if SKIPPED in statuses:
        return [f"skipped {allocator}::{name}: {lines[-1]}" for name in names]

    said = Counter(" ".join(line.split()[:2]) for line in lines)
    log = [line if line.startswith("version ") else f"    {line}" for line in lines if not line.startswith("right ")]
    ending = "the time ran out" if statuses == [None, None] else f"the ranks ended with {statuses}"
    has_stopped = False
    for name in names:
        if said[f"right {name}"] == 2:
            log.append(f"ok      {allocator}::{name}")
        elif said[f"wrong {name}"]:
            log.append(f"FAILED  {allocator}::{name}: the bytes are wrong")
        elif has_stopped:
            log.append(f"skipped {allocator}::{name}: an earlier case ended its processes")
        else:
            log.append(f"FAILED  {allocator}::{name}: {ending}")
            has_stopped = True
    if statuses != [0, 0] and not has_stopped:
        log.append(f"FAILED  {allocator}: after the last case, {ending}")
    return log


def main(library: str, seconds: float, jobs: int, long: int) -> int:
    end, verdicts = time.monotonic() + seconds, Counter[str]()
    with ThreadPoolExecutor(jobs) as pool:
        for log in pool.map(lambda allocator: judge(allocator, library, long, end), ALLOCATORS):
            print("\n".join(log))
            verdicts.update(line.partition(" ")[0] for line in log)
    print(f"{verdicts['ok']} passed, {verdicts['FAILED']} failed, {verdicts['skipped']} skipped")
    return int(verdicts["FAILED"] > 0)


if __name__ == "__main__":
    given = sys.argv[1:]
    if given[:1] == ["rank"]:
        play(int(given[1]), int(given[2]), given[3], given[4], int(given[5]))
    elif len(given) == 3 or given[3:] == ["small"]:
        sys.exit(main(given[0], float(given[1]), int(given[2]), SMALL_LONG if given[3:] else LONG))
    else:
        sys.exit(__doc__)
