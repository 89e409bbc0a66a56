"""Bidirectional attention within an image, as in Gemma 3 and Gemma 4.

An image's tokens must all be in one step, so the scheduler is told not to cut a prompt there. A
prefix hit may still end inside an image, since the cached tokens were computed with all of it.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import nn
from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.layers.attention import Attention
from vllm.v1.core.sched.output import SchedulerOutput

from backend_plugin.core.device import Device
from backend_plugin.core.errors import PluginError
from backend_plugin.host.attention import LOOKAHEAD
from backend_plugin.host.step.participant import Participant, PassInputs

# By architecture, whether its layers without a sliding window look ahead too.
_IN_FULL_ATTENTION = {
    "Gemma3ForConditionalGeneration": True,
    "Gemma4ForConditionalGeneration": False,
    "Gemma4UnifiedForConditionalGeneration": False,
}


def sees_whole_images(model: ModelConfig) -> bool:
    return bool(model.is_multimodal_model and model.is_mm_prefix_lm)


def whole_image_problems(model: ModelConfig, device: Device) -> Iterator[tuple[str, str]]:
    subject = "bidirectional attention over images"
    way_out = "To serve text alone, add --language-model-only."
    if model.architecture not in _IN_FULL_ATTENTION:
        yield f"{subject} in {model.architecture}", way_out
    elif not device.capabilities.lookahead_attention:
        yield f"{subject} on the {device.name} device", way_out


def tokens_for_item(item_tokens: int, drafts: int) -> int:
    """A drafter needs room for its drafts, and makes the chunk before an item end a token early."""
    return item_tokens + (1 + drafts if drafts else 0)


def require_room_for_item(config: VllmConfig, item_tokens: int) -> None:
    """The scheduler would wait for ever for a step in which the item fits."""
    scheduler, speculation = config.scheduler_config, config.speculative_config
    needed = tokens_for_item(item_tokens, speculation.num_speculative_tokens if speculation else 0)
    limits = {
        "--max-num-batched-tokens": scheduler.max_num_batched_tokens,
        "--max-num-scheduled-tokens": scheduler.max_num_scheduled_tokens,
        "--long-prefill-token-threshold": scheduler.long_prefill_token_threshold,
    }
    for flag, limit in limits.items():
        if limit and limit < needed:
            raise PluginError(
                f"{config.model_config.architecture} computes an image or a video in one step, "
                f"but {flag} is {limit}. Raise it to {needed}, or add --language-model-only."
            )


class WholeImages(Participant):
    """Tells the attention layers how far ahead each token of a step may look."""

    def __init__(self, config: ModelConfig, model: nn.Module, device: torch.device) -> None:
        self._device = device
        self._images: dict[str, list[tuple[int, int]]] = {}  # first and last positions, by request
        for layer in model.modules():
            if isinstance(layer, Attention):
                slides = layer.sliding_window is not None
                layer.impl.looks_ahead = slides or _IN_FULL_ATTENTION[config.architecture]

    def begin_step(self, step: SchedulerOutput) -> None:
        for request_id in step.finished_req_ids:
            self._images.pop(request_id, None)
        for new in step.scheduled_new_reqs:
            self._images[new.req_id] = [
                image
                for item in new.mm_features or ()
                if item.modality in ("image", "video")
                for image in item.mm_position.extract_embeds_range()
            ]

    def before_pass(self, inputs: PassInputs) -> None:
        lookahead = np.zeros(len(inputs.plan.token_ids), np.int32)
        for work, first_row in zip(inputs.batch, inputs.plan.query_starts.tolist(), strict=False):
            done = work.request.computed
            for first, last in self._images.get(work.request.id, ()):
                if first < work.end <= last:
                    raise PluginError(
                        f"The scheduler ended a step inside an image of request {work.request.id}, "
                        "but this model needs each image whole. Use vLLM's own scheduler."
                    )
                if done <= last < work.end:
                    positions = np.arange(max(first, done), last + 1)
                    lookahead[first_row + positions - done] = last - positions
        if lookahead.any():
            inputs.side_inputs[LOOKAHEAD] = torch.from_numpy(lookahead).to(self._device)
