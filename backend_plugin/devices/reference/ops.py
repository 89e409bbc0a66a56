"""Every op in plain torch, mostly in float32. A device overrides those that it can speed up."""

import torch

from backend_plugin.devices.reference.attention import AttentionOps
from backend_plugin.devices.reference.elementwise import ElementwiseOps
from backend_plugin.devices.reference.encoder import EncoderOps
from backend_plugin.devices.reference.linear import LinearOps
from backend_plugin.devices.reference.low_rank import LowRankOps
from backend_plugin.devices.reference.recurrent import RecurrentOps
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
    SparseOps,
):
    def __init__(self, device: torch.device) -> None:
        self.device = device
