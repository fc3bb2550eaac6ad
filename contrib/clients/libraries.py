"""Which UCX a process has loaded."""

from __future__ import annotations

import os
import re
from pathlib import Path


def check(process: int | str = "self") -> None:
    """The process must have a libucp, and all its libraries with UCX's names must lie under $EXPECTED_UCX."""
    mapped = set(re.findall(r"/.*/libuc[ptsm][-._].*", Path(f"/proc/{process}/maps").read_text()))
    assert any("/libucp" in path for path in mapped), f"process {process} has no libucp"
    foreign = {path for path in mapped if not path.startswith(os.environ["EXPECTED_UCX"])}
    assert not foreign, f"another UCX is mapped: {foreign}"
