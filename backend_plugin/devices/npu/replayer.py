"""Replays decode steps from captured graphs, with their tokens padded to a few sizes."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from backend_plugin.core.log import logger, warn_once
from backend_plugin.core.plan import DeviceMetadata, Phase
from backend_plugin.devices.npu.attention_metadata import AttentionMetadata
from backend_plugin.devices.npu.graphs import Capture
from backend_plugin.devices.npu.ops import NpuOps
from backend_plugin.devices.npu.recurrent_metadata import RecurrentMetadata

# No gap is wider than the block that takes the padding, so each padding token has its own slot.
SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 192, 256)
_MOST_TOKENS_OF_A_REQUEST = 16  # a sampled token and its drafts
# Each graph takes one of the chip's 2,048 streams. HCCL and a drafter need some too.
_MOST_GRAPHS = 900

Forward = Callable[[Mapping[str, Any]], Any]


@dataclass(frozen=True)
class _Replay:
    """A capture, with the tensors from which its graphs read and to which they write."""

    capture: Capture
    inputs: dict[str, Tensor]
    slots: dict[int, Tensor]  # by the index of their plan
    output: Any


class GraphReplayer:
    """A kind of pass runs as usual the first time, which builds whatever a layer builds lazily."""

    def __init__(self, ops: NpuOps) -> None:
        self._ops, self._pool = ops, ops.torch_npu.npu.graph_pool_handle()
        self._seen: set[Hashable] = set()
        self.replays: dict[Hashable, _Replay] = {}
        self._may_capture = True

    def run(
        self, forward: Forward, inputs: Mapping[str, Any], plans: Sequence[DeviceMetadata]
    ) -> Any:
        tokens = _decode_tokens(inputs, plans)
        if tokens is None:
            return forward(inputs)
        size = next(size for size in SIZES if size >= tokens)
        key = size, _kind_of(inputs, plans)
        if key not in self.replays and key in self._seen and self._may_capture:
            self._capture(key, forward, inputs, plans, size)
        self._seen.add(key)
        if (replay := self.replays.get(key)) is None:
            return forward(inputs)
        for name, padded in replay.inputs.items():
            padded.narrow(_token_axis(name), 0, tokens).copy_(inputs[name])
        for index, slots in replay.slots.items():
            slots.copy_(self._ops.upload(plans[index].padded_slots(size)))
        replay.capture.replay(plans, tokens)
        return tree_map_only(Tensor, lambda padded: padded[:tokens].clone(), replay.output)

    def _capture(
        self,
        key: Hashable,
        forward: Forward,
        inputs: Mapping[str, Any],
        plans: Sequence[DeviceMetadata],
        size: int,
    ) -> None:
        padded = {name: _zeros(name, x, size) for name, x in inputs.items() if torch.is_tensor(x)}
        slots = {
            index: self._ops.upload(plan.padded_slots(size))
            for index, plan in enumerate(plans)
            if plan.fits_graphs
        }
        capture = self._ops.capture = Capture(plans, self._pool)
        try:
            for index, own in slots.items():
                plans[index].graph_slots = own
            with capture.recording():
                output = forward({**inputs, **padded})
        except RuntimeError as error:
            self._may_capture = False
            cause = str(error).strip().partition("\n")[0]
            warn_once(
                f"Decode steps run without graphs, which is slower. A capture failed: {cause}"
            )
            return
        finally:
            self._ops.capture = None
            for plan in plans:
                plan.graph_slots = None
        self.replays[key] = _Replay(capture, padded, slots, output)
        if (len(self.replays) + 1) * len(capture.graphs) > _MOST_GRAPHS:
            self._may_capture = False
            logger.info("No more graphs are captured, to leave the chip enough streams.")


def _decode_tokens(inputs: Mapping[str, Any], plans: Sequence[DeviceMetadata]) -> int | None:
    """The pass's tokens, or None if it is not worth a graph or cannot be padded."""
    tokens = inputs["positions"].shape[-1]
    for plan in plans:
        if not isinstance(plan, AttentionMetadata | RecurrentMetadata):
            return None
        step = plan.step
        is_long = np.diff(step.query_starts).max() > _MOST_TOKENS_OF_A_REQUEST
        if is_long or Phase.PREFILL in step.phases or step.query_starts[-1] != tokens:
            return None
    by_token = all(
        x.dim() and x.shape[_token_axis(name)] == tokens
        for name, x in inputs.items()
        if torch.is_tensor(x)
    )
    return tokens if plans and by_token and tokens <= SIZES[-1] else None


def _kind_of(inputs: Mapping[str, Any], plans: Sequence[DeviceMetadata]) -> Hashable:
    """All that a pass's Python may branch on, apart from its number of tokens."""
    forms = (
        (name, (x.dtype, x.movedim(_token_axis(name), 0).shape[1:]) if torch.is_tensor(x) else x)
        for name, x in inputs.items()
    )
    return *forms, *(plan.fits_graphs for plan in plans)


def _token_axis(name: str) -> int:
    """M-RoPE's positions are [axes, tokens]."""
    return -1 if name == "positions" else 0


def _zeros(name: str, like: Tensor, size: int) -> Tensor:
    shape = list(like.shape)
    shape[_token_axis(name)] = size
    return like.new_zeros(shape)
