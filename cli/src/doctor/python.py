"""Run by `rucx doctor`. Prints paths, each ended by a NUL.

Alone, it prints each libucp that this Python's packages carry. Given one, it opens that and prints each that is then mapped.
"""

from __future__ import annotations

import ctypes
import glob
import os
import sys
from collections.abc import Iterator


def carried() -> Iterator[str]:
    # Where auditwheel puts a wheel's libraries, where the wheel of UCX itself has them, and where conda does.
    places = [os.path.join(glob.escape(site), within) for site in sys.path if site for within in ("*.libs", "libucx/lib")]
    for place in [*places, glob.escape(sys.prefix) + "/lib"]:
        for name in ("libucp.so.0", "libucp-*.so*"):
            yield from glob.glob(os.path.join(place, name))


def mapped_by(library: str) -> Iterator[str]:
    ctypes.CDLL(library)
    with open("/proc/self/maps", "rb") as maps:
        paths = (os.fsdecode(line.rstrip(b"\n").split(None, 5)[-1]) for line in maps)
        yield from (path for path in paths if os.path.basename(path).startswith(("libucp.", "libucp-")))


for found in sorted(set(mapped_by(sys.argv[1]) if sys.argv[1:] else carried())):
    sys.stdout.buffer.write(os.fsencode(found) + b"\0")
