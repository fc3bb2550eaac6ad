"""The few calls of libucp that the tensor check makes, by ctypes."""

from __future__ import annotations

import ctypes
import os
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int8, c_size_t, c_uint64, c_void_p
from multiprocessing.connection import Connection
from typing import Any, Iterator

FEATURE_TAG, FEATURE_RMA = 1, 2
IN_PROGRESS = 1
# A call that returns a request gives a status in its place as a pointer to one of the last addresses.
FIRST_ERROR = 2**64 - 100
TAG, WHOLE_TAG = 1, 2**64 - 1


def fields(*words: int) -> ctypes.Array[c_uint64]:
    """A structure that starts with these words. The first is the mask, which says that only they are to be read."""
    return (c_uint64 * 32)(*words)


class Link:
    """A context, a worker, and an endpoint to the process at the other end of `peer`."""

    def __init__(self, path: str, peer: Connection) -> None:
        self.library, self.peer, self.plain = ctypes.CDLL(path), peer, fields()
        self.context, self.worker, self.ep = c_void_p(), c_void_p(), c_void_p()
        address, length = c_void_p(), c_size_t()
        # ucp_init is an inline function around this one.
        self.must("ucp_init_version", 1, 22, fields(1, FEATURE_TAG | FEATURE_RMA), None, byref(self.context))
        self.must("ucp_worker_create", self.context, fields(), byref(self.worker))
        self.must("ucp_worker_get_address", self.worker, byref(address), byref(length))
        theirs = ctypes.create_string_buffer(self.trade(ctypes.string_at(address, length.value)))
        self.call(None, "ucp_worker_release_address", self.worker, address)
        self.must("ucp_ep_create", self.worker, fields(1, ctypes.addressof(theirs)), byref(self.ep))

    def call(self, result: Any, name: str, *arguments: object) -> Any:
        function = getattr(self.library, name)
        function.restype = result
        return function(*arguments)

    def check(self, name: str, status: int) -> None:
        if status:
            raise RuntimeError(f"{name}: {self.call(c_char_p, 'ucs_status_string', status).decode()}")

    def must(self, name: str, *arguments: object) -> None:
        self.check(name, self.call(c_int8, name, *arguments))

    def progress(self) -> None:
        if not self.call(ctypes.c_uint, "ucp_worker_progress", self.worker):
            os.sched_yield()

    def complete(self, name: str, *arguments: object) -> None:
        """Makes a call that returns a request, and waits for that."""
        request = self.call(c_uint64, name, *arguments, self.plain)
        if request == 0 or request >= FIRST_ERROR:
            return self.check(name, ctypes.c_int64(request).value)
        while (status := self.call(c_int8, "ucp_request_check_status", c_void_p(request))) == IN_PROGRESS:
            self.progress()
        self.call(None, "ucp_request_free", c_void_p(request))
        self.check(name, status)

    def trade(self, ours: object = None) -> Any:
        """Swaps a small object with the peer outside the library, and serves the peer meanwhile."""
        self.peer.send(ours)
        while not self.peer.poll():
            self.progress()
        return self.peer.recv()

    def send(self, address: int, length: int) -> None:
        self.complete("ucp_tag_send_nbx", self.ep, c_void_p(address), c_size_t(length), c_uint64(TAG))

    def receive(self, address: int, length: int) -> None:
        self.complete("ucp_tag_recv_nbx", self.worker, c_void_p(address), c_size_t(length), c_uint64(TAG), c_uint64(WHOLE_TAG))

    @contextmanager
    def expose(self, address: int, length: int) -> Iterator[tuple[int, c_void_p]]:
        """Maps these bytes while the peer does the same with its own, and gives their address there and the key."""
        memh, packed, size, key = c_void_p(), c_void_p(), c_size_t(), c_void_p()
        self.must("ucp_mem_map", self.context, fields(3, address, length), byref(memh))
        self.must("ucp_rkey_pack", self.context, memh, byref(packed), byref(size))
        remote, theirs = self.trade((address, ctypes.string_at(packed, size.value)))
        self.call(None, "ucp_rkey_buffer_release", packed)
        self.must("ucp_ep_rkey_unpack", self.ep, theirs, byref(key))
        yield remote, key
        self.complete("ucp_ep_flush_nbx", self.ep)
        self.call(None, "ucp_rkey_destroy", key)
        self.trade()
        self.must("ucp_mem_unmap", self.context, memh)

    def access(self, verb: str, address: int, length: int, remote: int, key: c_void_p) -> None:
        """A "put" or a "get"."""
        self.complete(f"ucp_{verb}_nbx", self.ep, c_void_p(address), c_size_t(length), c_uint64(remote), key)

    def close(self) -> None:
        self.trade()
        self.complete("ucp_ep_close_nbx", self.ep)
        self.trade()
        self.call(None, "ucp_worker_destroy", self.worker)
        self.call(None, "ucp_cleanup", self.context)
