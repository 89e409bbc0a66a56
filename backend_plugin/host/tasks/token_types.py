"""Tells a cross-encoder which tokens of a pair belong to its second text."""

import inspect

import torch
from torch import nn

from backend_plugin.host.step.participant import Participant, PassInputs
from backend_plugin.host.tasks.pooling import PoolingRequest


def takes_token_types(model: nn.Module) -> bool:
    return "token_type_ids" in inspect.signature(model.forward).parameters


class TokenTypes(Participant):
    """For a model that takes `token_type_ids`. Its prompts are never chunked."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def before_pass(self, inputs: PassInputs) -> None:
        types = None
        for work, first_row in zip(inputs.batch, inputs.plan.query_starts.tolist(), strict=False):
            if not isinstance(request := work.request, PoolingRequest):  # a trial
                continue
            second = (request.params.extra_kwargs or {}).get("compressed_token_type_ids")
            if second is None:
                continue
            if types is None:
                types = torch.zeros(len(inputs.plan.token_ids), dtype=torch.int64)
            # Newer releases give the second text's end too, since padding may follow it.
            start, end = (second, None) if isinstance(second, int) else second
            types[first_row : first_row + work.count][start:end] = 1
        if types is not None:
            inputs.arguments["token_type_ids"] = types.to(self._device)
