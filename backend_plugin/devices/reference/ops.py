"""Every op in plain torch, mostly in float32. A device overrides those that it can speed up."""

from types import MethodType
from typing import Any

import torch
from numpy.typing import NDArray

from backend_plugin.core.device import Device
from backend_plugin.core.ops import Ops
from backend_plugin.devices.reference.attention import AttentionOps
from backend_plugin.devices.reference.elementwise import ElementwiseOps
from backend_plugin.devices.reference.encoder import EncoderOps
from backend_plugin.devices.reference.linear import LinearOps
from backend_plugin.devices.reference.low_rank import LowRankOps
from backend_plugin.devices.reference.recurrent import RecurrentOps
from backend_plugin.devices.reference.routing import RoutingOps
from backend_plugin.devices.reference.sampling import SamplingOps
from backend_plugin.devices.reference.sparse import SparseOps


class ReferenceOps(
    SamplingOps,
    AttentionOps,
    ElementwiseOps,
    EncoderOps,
    LinearOps,
    LowRankOps,
    RecurrentOps,
    RoutingOps,
    SparseOps,
):
    def __init__(self, device: torch.device) -> None:
        self.device = device

    def upload(self, array: NDArray[Any]) -> torch.Tensor:
        return torch.from_numpy(array).to(self.device)

    def download(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to("cpu", non_blocking=True, copy=True)


def add_missing_ops(device: Device) -> None:
    """Keeps a device working whose ops do not inherit ours, and are older than some of them."""
    ops = device.ops
    for name in dir(Ops):
        own = getattr(ops, name, None)
        is_only_declared = getattr(own, "__func__", None) is getattr(Ops, name)
        if not name.startswith("_") and (own is None or is_only_declared):
            setattr(ops, name, MethodType(getattr(ReferenceOps, name), ops))
            vars(ops).setdefault("device", device.torch_device)
