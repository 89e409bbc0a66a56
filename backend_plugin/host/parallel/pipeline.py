"""This rank's stage of the pipeline. Without pipeline parallelism it is both first and last."""

from typing import TypeAlias, cast

import torch
from torch import Tensor
from vllm.distributed import get_pp_group
from vllm.model_executor.models.interfaces import EagleModelMixin
from vllm.sequence import IntermediateTensors

# The last stage returns hidden states, with auxiliary ones if an EAGLE3 head needs them.
ModelOutput: TypeAlias = IntermediateTensors | Tensor | tuple[Tensor, list[Tensor]]


class Stage:
    def __init__(self) -> None:
        self._group = get_pp_group()
        self.is_first: bool = self._group.is_first_rank
        self.is_last: bool = self._group.is_last_rank

    def receive(self) -> IntermediateTensors | None:
        """The step's activations, from the stage before."""
        return None if self.is_first else IntermediateTensors(self._group.recv_tensor_dict())

    def finish(
        self, received: IntermediateTensors | None, out: ModelOutput
    ) -> tuple[Tensor, Tensor]:
        """Returns the final hidden states, and the features that a draft head reads.

        Any stage but the last sends its output on, and returns tensors of shape [tokens, 0].
        """
        earlier = _auxiliary_states(received)
        if not self.is_last:
            passed = cast(IntermediateTensors, out).tensors
            tensors = {name: x if x is None else x.contiguous() for name, x in passed.items()}
            self._group.send_tensor_dict({**earlier, **tensors})
            hidden = passed["hidden_states"]
            nothing = hidden.new_empty(len(hidden), 0)
            return nothing, nothing
        hidden, own = out if isinstance(out, tuple) else (out, [])
        # On some releases, the model has already put the earlier stages' states before its own.
        features = [state for state in earlier.values() if not any(state is x for x in own)] + own
        return hidden, torch.cat(features, 1) if features else hidden


def _auxiliary_states(received: IntermediateTensors | None) -> dict[str, Tensor]:
    """The hidden states that earlier stages kept for an EAGLE3 head, in the order of layers."""
    tensors = received.tensors if received is not None else {}
    prefix = EagleModelMixin.AUX_HIDDEN_STATE_KEY
    return {name: tensor for name, tensor in tensors.items() if name.startswith(prefix)}
