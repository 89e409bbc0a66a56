"""Runs a function in several processes that share a segment, without vLLM."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

from backend_plugin.devices.cpu.device import CpuDevice


def _as_rank(function, rank, board, barrier, timeout):
    def gather(value):
        board[rank] = value
        barrier.wait(60)
        values = list(board)
        barrier.wait(60)
        return values

    device = CpuDevice()
    return function(rank, lambda: device.connect_ranks(rank, gather, timeout), gather)


def on_sharing_ranks(function, ranks, timeout=60):
    """Each rank's future of `function(rank, connect, gather)`."""
    spawn = multiprocessing.get_context("spawn")
    with spawn.Manager() as manager:
        board, barrier = manager.list([None] * ranks), manager.Barrier(ranks)
        pools = [ProcessPoolExecutor(1, spawn) for _ in range(ranks)]
        futures = [
            pool.submit(_as_rank, function, rank, board, barrier, timeout)
            for rank, pool in enumerate(pools)
        ]
        for pool in pools:
            pool.shutdown()
    return futures
