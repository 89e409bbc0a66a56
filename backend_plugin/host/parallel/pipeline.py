"""This rank's stage of the pipeline. Without pipeline parallelism it is both first and last."""

from typing import Any

import torch
from torch import Tensor
from vllm.distributed import get_pp_group
from vllm.model_executor.models.interfaces import EagleModelMixin
from vllm.sequence import IntermediateTensors


class Stage:
    def __init__(self) -> None:
        self._group = get_pp_group()
        self.is_first: bool = self._group.is_first_rank
        self.is_last: bool = self._group.is_last_rank

    def receive(self) -> IntermediateTensors | None:
        """The step's activations, from the stage before."""
        return None if self.is_first else IntermediateTensors(self._group.recv_tensor_dict())

    def finish(self, received: IntermediateTensors | None, out: Any) -> tuple[Tensor, Tensor]:
        """From the model's output to hidden states and a draft head's features.

        An earlier stage sends its output on, and returns rows without columns.
        """
        taps = _taps(received)
        if not self.is_last:
            tensors = {name: x if x is None else x.contiguous() for name, x in out.tensors.items()}
            self._group.send_tensor_dict({**taps, **tensors})
            hidden = out["hidden_states"]
            nothing = hidden.new_empty(len(hidden), 0)
            return nothing, nothing
        hidden, own = out if isinstance(out, tuple) else (out, [])
        # On some releases, the model has already put the earlier stages' taps before its own.
        features = [tap for tap in taps.values() if not any(tap is x for x in own)] + own
        return hidden, torch.cat(features, 1) if features else hidden


def _taps(received: IntermediateTensors | None) -> dict[str, Tensor]:
    """The hidden states that earlier stages kept for an EAGLE3 head, in the order of layers."""
    tensors = received.tensors if received is not None else {}
    prefix = EagleModelMixin.AUX_HIDDEN_STATE_KEY
    return {name: tensor for name, tensor in tensors.items() if name.startswith(prefix)}
