"""Feeds the model the embeddings that a request gives in place of its prompt's tokens."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group
from vllm.model_executor.models.interfaces import requires_raw_input_tokens
from vllm.v1.core.sched.output import SchedulerOutput

from backend_plugin.core.errors import UnsupportedError
from backend_plugin.host.current import current_device
from backend_plugin.host.media.embedding_checks import embedding_width
from backend_plugin.host.media.embedding_trial import check_at_next_pass
from backend_plugin.host.step.participant import Participant, PassInputs


@dataclass(frozen=True)
class _Prompt:
    embeddings: Tensor  # [prompt length, width], in CPU memory
    is_given: Tensor  # [prompt length]: false where the prompt has a token


class PromptEmbeddings(Participant):
    """Only the first pipeline stage has work to do. The front end has checked the embeddings."""

    def __init__(self, config: VllmConfig, model: nn.Module, device: torch.device) -> None:
        model_config = config.model_config
        if model_config.attn_type == "encoder_only":
            raise UnsupportedError("--enable-prompt-embeds with an encoder", "Leave it out.")
        self._model: Any = model
        self._device, self._dtype = device, model_config.dtype
        self._width, self._is_first = embedding_width(model_config), get_pp_group().is_first_rank
        # `Media` embeds every pass of a multimodal model, so its tokens take no new path here.
        self._needs_trial = self._is_first and not model_config.is_multimodal_model
        # A device that compiles its passes must see the same inputs in each as in the warm-up.
        self._in_every_pass = self._is_first and current_device().capabilities.static_shapes
        self._prompts: dict[str, _Prompt] = {}
        self._in_trial = False

    def warm_up(self) -> None:
        if self._needs_trial:
            self._in_trial = True
            check_at_next_pass(self._model, self._width, self._with_embeddings)

    def begin_step(self, step: SchedulerOutput) -> None:
        for request_id in step.finished_req_ids:
            self._prompts.pop(request_id, None)
        for new in step.scheduled_new_reqs:
            if self._is_first and new.prompt_embeds is not None:
                is_token = new.prompt_is_token_ids or [False] * len(new.prompt_embeds)
                is_given = ~torch.tensor(is_token, dtype=torch.bool)
                self._prompts[new.req_id] = _Prompt(new.prompt_embeds, is_given)

    def before_pass(self, inputs: PassInputs) -> None:
        if self._in_trial:
            self._in_trial = False  # the trial starts from the tokens
            return
        pieces = self._pieces(inputs) if self._prompts else []
        if not pieces and not self._in_every_pass:
            return
        # These have the pass's own size, which may be padded, so the device sees no new shape.
        size = len(inputs.plan.token_ids)
        given = torch.zeros(size, self._width, dtype=self._dtype)
        is_given = torch.zeros(size, 1, dtype=torch.bool)
        for first_row, piece in pieces:
            rows = slice(first_row, first_row + len(piece.embeddings))
            given[rows], is_given[rows, 0] = piece.embeddings, piece.is_given
        arguments = inputs.arguments
        if arguments["inputs_embeds"] is None:
            embedded = self._model.embed_input_ids(arguments["input_ids"])
            arguments.update(self._with_embeddings(arguments, embedded))
        arguments["inputs_embeds"] = torch.where(
            is_given.to(self._device), given.to(self._device), arguments["inputs_embeds"]
        )

    def _pieces(self, inputs: PassInputs) -> list[tuple[int, _Prompt]]:
        """The part of each prompt that lies in this pass, with its first row there."""
        pieces = []
        for work, first_row in zip(inputs.batch, inputs.plan.query_starts.tolist(), strict=False):
            prompt, start = self._prompts.get(work.request.id), work.request.computed
            if prompt is not None and start < len(prompt.embeddings):
                chunk = slice(start, work.end)
                piece = _Prompt(prompt.embeddings[chunk], prompt.is_given[chunk])
                pieces.append((first_row, piece))
        return pieces

    def _with_embeddings(self, arguments: dict[str, Any], embeddings: Tensor) -> dict[str, Any]:
        # Some models raise an error if they are given both tokens and embeddings.
        tokens = arguments["input_ids"] if requires_raw_input_tokens(self._model) else None
        return {**arguments, "input_ids": tokens, "inputs_embeds": embeddings}
