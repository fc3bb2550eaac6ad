"""A Dask shuffle between worker processes over UCXX. It is checked against NumPy, and prints its median seconds."""

from __future__ import annotations

import argparse
import importlib
import logging
import statistics
import time
from typing import Any

import libraries

numpy: Any = importlib.import_module("numpy")
array: Any = importlib.import_module("dask.array")
distributed: Any = importlib.import_module("distributed")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=4096, help="of the square of 8-byte numbers")
    parser.add_argument("--parts", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    side, width = options.side, options.side // options.parts
    cluster = distributed.LocalCluster(
        protocol="ucxx", host="127.0.0.1", n_workers=2, threads_per_worker=1, dashboard_address=None, silence_logs=logging.ERROR
    )
    with cluster, distributed.Client(cluster) as client:
        times = []
        for seed in range(options.rounds):
            rows = array.random.default_rng(seed).integers(2**40, size=(side, side), chunks=(width, side)).persist()
            whole = rows.compute()
            start = time.perf_counter()
            # Every block of rows gives a piece to every block of columns, from worker to worker.
            columns = rows.rechunk((side, width), method="p2p").persist()
            distributed.wait(columns)
            times.append(time.perf_counter() - start)
            assert numpy.array_equal(columns.compute(), whole), "the shuffle has changed the data"
            assert all(client.has_what().values()), "a worker has taken no part"
        for process in [*(nanny.pid for nanny in cluster.workers.values()), "self"]:
            libraries.check(process)
    print(f"checks passed\n{statistics.median(times):.3f}")


if __name__ == "__main__":
    main()
