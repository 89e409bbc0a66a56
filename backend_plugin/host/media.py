"""Images and other media: runs their encoder, and splices its output into a step's embeddings."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from vllm.multimodal.utils import group_and_batch_mm_kwargs, set_mm_embedding_modality
from vllm.v1.core.sched.output import SchedulerOutput

from backend_plugin.core.plan import StepPlan
from backend_plugin.runner.request import Work


@dataclass
class _RequestMedia:
    items: list[Any]  # vLLM's MultiModalFeatureSpec, in prompt order
    # M-RoPE gives each prompt token three positions. Later tokens count on from `shift`.
    prompt_positions: Tensor | None = None
    shift: int = 0


class Media:
    """Only the first pipeline stage `embeds`. Later ones need just the positions."""

    def __init__(self, model: Any, device: torch.device, uses_mrope: bool, embeds: bool) -> None:
        self._model, self._device, self._uses_mrope = model, device, uses_mrope
        self.embeds = embeds
        self._requests: dict[str, _RequestMedia] = {}
        # By content hash, so a repeated image is encoded once. The scheduler bounds it.
        self.encoded: dict[str, Tensor] = {}

    def update(self, step: SchedulerOutput) -> None:
        for request_id in step.finished_req_ids:
            self._requests.pop(request_id, None)
        for identifier in step.free_encoder_mm_hashes:
            self.encoded.pop(identifier, None)
        for new in step.scheduled_new_reqs:
            if new.mm_features:
                media = self._requests[new.req_id] = _RequestMedia(list(new.mm_features))
                if self._uses_mrope:
                    media.prompt_positions, media.shift = self._model.get_mrope_input_positions(
                        new.prompt_token_ids, new.mm_features
                    )
        if not self.embeds:
            return
        # Newer schedulers send an item's pixels only while they are needed.
        for request_id, updates in getattr(step, "encoder_input_updates", {}).items():
            items = self._requests[request_id].items
            for index, data in updates.items():
                items[index] = replace(items[index], data=data)
        for request_id, indices in step.scheduled_encoder_inputs.items():
            for index in indices:
                self._encode(self._requests[request_id].items[index])

    def embed(self, batch: Sequence[Work], plan: StepPlan, token_ids: Tensor) -> Tensor:
        pieces, is_media = [], torch.zeros(len(token_ids), dtype=torch.bool)
        for work, first_row in zip(batch, plan.query_starts.tolist(), strict=False):
            media = self._requests.get(work.request.id)
            for item in media.items if media else ():
                place = item.mm_position
                # The part of the item's placeholder in this chunk, counted from its start.
                ahead = place.offset - work.request.computed
                start, stop = max(-ahead, 0), min(work.count - ahead, place.length)
                if start >= stop:
                    continue
                first, last = place.get_embeds_indices_in_range(start, stop)
                if first < last:
                    piece = self.encoded[item.identifier][first:last]
                    pieces.append(set_mm_embedding_modality(piece, item.modality))
                    rows = is_media[first_row + ahead + start : first_row + ahead + stop]
                    rows[:] = True if place.is_embed is None else place.is_embed[start:stop]
        return self._model.embed_input_ids(
            token_ids, multimodal_embeddings=pieces, is_multimodal=is_media
        )

    def positions(self, batch: Sequence[Work], plan: StepPlan) -> Tensor:
        """On the host: [tokens], or [3, tokens] under M-RoPE."""
        plain = torch.from_numpy(plan.positions)
        if not self._uses_mrope:
            return plain
        positions = plain.repeat(3, 1)
        for work, first_row in zip(batch, plan.query_starts.tolist(), strict=False):
            media = self._requests.get(work.request.id)
            if media and media.prompt_positions is not None:
                own = positions[:, first_row : first_row + work.count]
                own += media.shift
                known = media.prompt_positions[:, work.request.computed : work.end]
                own[:, : known.shape[1]] = known
        return positions

    def _encode(self, item: Any) -> None:
        """One item at a time: its result is then the same in any company, and memory is bounded."""
        if item.identifier not in self.encoded:
            batches = group_and_batch_mm_kwargs([(item.modality, item.data)], device=self._device)
            for _, _, inputs in batches:
                (self.encoded[item.identifier],) = self._model.embed_multimodal(**inputs)
