"""Importing it registers the backend, which here is gloo."""

from habana_frameworks import calls
from torch import distributed


def _create(store, rank, size, timeout):
    calls["hccl_group"] += 1
    return distributed.ProcessGroupGloo(store, rank, size, timeout)


distributed.Backend.register_backend("hccl", _create, devices=["cpu"])
