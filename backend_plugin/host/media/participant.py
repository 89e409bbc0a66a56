"""Images and other media: splices their embeddings into a step, and gives tokens their positions.

A request whose media cannot be used fails alone. The scheduler has planned its step already, so it
runs beside the others with filler for the bad item, and is then reported as failed.
Everything before that item is computed as usual, because other requests may share those blocks.
"""

from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group
from vllm.model_executor.models.interfaces import SupportsMultiModal
from vllm.multimodal.inputs import MultiModalFeatureSpec
from vllm.multimodal.utils import set_mm_embedding_modality
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput

from backend_plugin.core.log import logger
from backend_plugin.core.plan import StepPlan
from backend_plugin.host.current import current_device
from backend_plugin.host.media.encoder import MediaEncoder, UnusableItemError
from backend_plugin.host.media.encoder_trial import warm_up_encoder
from backend_plugin.host.media.failures import FailedItems, Failure
from backend_plugin.host.step.participant import Participant, PassInputs
from backend_plugin.runner.request import Work


@dataclass
class _RequestMedia:
    items: list[MultiModalFeatureSpec]  # in prompt order
    # M-RoPE gives each prompt token three positions. A later token's is its index plus `shift`.
    prompt_positions: Tensor | None = None
    shift: int = 0
    failures: list[Failure] = field(default_factory=list)


@dataclass
class _Piece:
    """The part of an item that lies in this step."""

    media: _RequestMedia
    item: MultiModalFeatureSpec
    rows: Tensor  # the indices of the step's tokens that it replaces
    embeddings: Tensor | None  # None if the item has failed


class Media(Participant):
    """The first pipeline stage encodes media and embeds tokens. Later ones need only positions."""

    def __init__(self, config: VllmConfig, model: SupportsMultiModal, device: torch.device) -> None:
        self._config, self._model, self._device = config, model, device
        self._encoder, self._stages = MediaEncoder(model, device), get_pp_group()
        self._uses_mrope = config.model_config.uses_mrope
        self.embeds = config.model_config.is_multimodal_model and self._stages.is_first_rank
        self._requests: dict[str, _RequestMedia] = {}
        # Embeddings by content hash, so that a repeated image is encoded once. The scheduler says
        # when to free each, which bounds their size.
        self.encoded: dict[str, Tensor] = {}
        self._failed_items = FailedItems()

    def warm_up(self) -> None:
        if self.embeds:
            warm_up_encoder(self._config, self._model, self._device)

    def blocks_ready(self, step: SchedulerOutput) -> None:
        """Encodes the step's new items. It waits until now so that KV transfers start first."""
        for request_id in step.finished_req_ids:
            self._requests.pop(request_id, None)
        for identifier in step.free_encoder_mm_hashes:
            self.encoded.pop(identifier, None)
        for new in step.scheduled_new_reqs:
            if new.mm_features:
                self._admit(new)
        if not self.embeds:
            return
        for new in step.scheduled_new_reqs:
            self._failed_items.reuse(new.block_ids)
        # Newer schedulers send an item's pixels only while they are needed.
        for request_id, updates in getattr(step, "encoder_input_updates", {}).items():
            items = self._requests[request_id].items
            for index, data in updates.items():
                items[index] = replace(items[index], data=data)
        for request_id, indices in step.scheduled_encoder_inputs.items():
            media = self._requests[request_id]
            for index in indices:
                self._embeddings_of(media, media.items[index])

    def before_pass(self, inputs: PassInputs) -> None:
        batch, plan, arguments = inputs.batch, inputs.plan, inputs.arguments
        if self._uses_mrope:
            arguments["positions"] = current_device().ops.upload(
                self.positions(batch, plan).numpy()
            )
        if self.embeds:
            arguments["inputs_embeds"] = self.embed(batch, plan, arguments["input_ids"])
        if self._stages.is_first_rank:
            inputs.failures.update(self._failures_in(batch))
        elif self.has_media(batch):
            inputs.failures.update(self._stages.recv_object(self._stages.rank_in_group - 1))

    def after_pass(self, inputs: PassInputs) -> None:
        # Only the first stage can see a failure, and only the last one answers the scheduler.
        if not self._stages.is_last_rank and self.has_media(inputs.batch):
            self._stages.send_object(inputs.failures, self._stages.rank_in_group + 1)

    def embed(self, batch: Sequence[Work], plan: StepPlan, token_ids: Tensor) -> Tensor:
        """The tokens' embeddings, with those of the media in place of their placeholders."""
        pieces = [
            piece
            for work, first_row in zip(batch, plan.query_starts.tolist(), strict=False)
            for piece in self._pieces(work, first_row)
        ]
        try:
            return self._splice(token_ids, pieces)
        except Exception:
            # Find the pieces that fail by themselves, and drop them. If there are none, the error
            # is not a request's fault, and the second attempt raises it again.
            for piece in pieces:
                self._try_alone(piece, token_ids)
            return self._splice(token_ids, pieces)

    def positions(self, batch: Sequence[Work], plan: StepPlan) -> Tensor:
        """The tokens' positions, in CPU memory. With M-RoPE, their shape is [3, tokens]."""
        if not self._uses_mrope:
            return torch.from_numpy(plan.positions)
        positions = torch.from_numpy(plan.positions).repeat(3, 1)
        for work, first_row in zip(batch, plan.query_starts.tolist(), strict=False):
            media = self._requests.get(work.request.id)
            if media and media.prompt_positions is not None:
                own = positions[:, first_row : first_row + work.count]
                own += media.shift
                known = media.prompt_positions[:, work.request.computed : work.end]
                own[:, : known.shape[1]] = known
        return positions

    def _failures_in(self, batch: Sequence[Work]) -> dict[str, str]:
        """Returns why each failed request has failed, by id, and marks its blocks as corrupt."""
        reasons = {}
        for work in batch:
            request = work.request
            if (media := self._requests.get(request.id)) is None:
                continue
            self._inherit_failures(media)
            if media.failures:
                self._failed_items.mark_corrupt(request.block_ids, media.failures)
                reasons[request.id] = reason = media.failures[0].reason
                logger.warning("Request %r fails: %s", request.id, reason)
        return reasons

    def has_media(self, batch: Sequence[Work]) -> bool:
        return any(work.request.id in self._requests for work in batch)

    def _admit(self, new: NewRequestData) -> None:
        media = self._requests[new.req_id] = _RequestMedia(list(new.mm_features))
        # This must come before the request's blocks count as reused, which can drop a failure.
        self._inherit_failures(media)
        if self._uses_mrope:
            self._place(media, new.prompt_token_ids)

    def _inherit_failures(self, media: _RequestMedia) -> None:
        """Fails a request that holds a known bad item, which a prefix cache hit would hide."""
        if known := self._failed_items.by_identifier:
            media.failures += filter(None, (known.get(item.identifier) for item in media.items))

    def _place(self, media: _RequestMedia, tokens: list[int]) -> None:
        """Sets the prompt's M-RoPE positions, or on failure those of its longest sound prefix."""

        def place_prefix(item_count: int) -> bool:
            last = media.items[item_count - 1].mm_position
            with suppress(Exception):
                media.prompt_positions, media.shift = self._mrope_positions(
                    tokens[: last.offset + last.length], media.items[:item_count]
                )
                return True
            return False

        try:
            media.prompt_positions, media.shift = self._mrope_positions(tokens, media.items)
        except Exception as error:
            media.failures.append(_failure("media", f"could not be given positions: {error!r}"))
            # Each prefix that succeeds sets the positions, and in a binary search the last one to
            # succeed is the longest.
            counts = range(1, len(media.items) + 1)
            bisect_left(counts, True, key=lambda count: not place_prefix(count))

    def _mrope_positions(
        self, tokens: list[int], items: list[MultiModalFeatureSpec]
    ) -> tuple[Tensor, int]:
        positions, shift = self._model.get_mrope_input_positions(tokens, items)
        if positions.shape != (3, len(tokens)):
            raise ValueError(f"{list(positions.shape)} positions for {len(tokens)} tokens")
        return positions, shift

    def _embeddings_of(self, media: _RequestMedia, item: MultiModalFeatureSpec) -> Tensor | None:
        """Encodes the item if need be. If it cannot be used, the request fails."""
        if failure := self._failed_items.by_identifier.get(item.identifier):
            media.failures.append(failure)
            return None
        if item.identifier not in self.encoded:
            try:
                self.encoded[item.identifier] = self._encoder.encode(item)
            except UnusableItemError as error:
                self._fail(media, item, str(error))
                return None
        return self.encoded[item.identifier]

    def _fail(self, media: _RequestMedia, item: MultiModalFeatureSpec, problem: str) -> None:
        failures = self._failed_items.by_identifier
        failure = failures.setdefault(item.identifier, _failure(item.modality, problem))
        media.failures.append(failure)

    def _pieces(self, work: Work, first_row: int) -> list[_Piece]:
        if (media := self._requests.get(work.request.id)) is None:
            return []
        pieces = []
        for item in media.items:
            place = item.mm_position
            # The part of the item's placeholder in this chunk, counted from its start.
            ahead = place.offset - work.request.computed
            start, stop = max(-ahead, 0), min(work.count - ahead, place.length)
            if start >= stop:
                continue
            first, last = place.get_embeds_indices_in_range(start, stop)
            if first < last:
                rows = torch.arange(start, stop) + first_row + ahead
                rows = rows if place.is_embed is None else rows[place.is_embed[start:stop]]
                whole = self._embeddings_of(media, item)
                part = None if whole is None else whole[first:last]
                pieces.append(_Piece(media, item, rows, part))
        return pieces

    def _splice(self, token_ids: Tensor, pieces: Sequence[_Piece]) -> Tensor:
        embeddings, is_media = [], torch.zeros(len(token_ids), dtype=torch.bool)
        for piece in pieces:
            if piece.embeddings is None:
                # The filler is token 0, since a placeholder may lie outside the vocabulary.
                token_ids = token_ids.index_fill(0, piece.rows.to(token_ids.device), 0)
            else:
                embeddings.append(set_mm_embedding_modality(piece.embeddings, piece.item.modality))
                is_media[piece.rows] = True
        return self._model.embed_input_ids(
            token_ids, multimodal_embeddings=embeddings, is_multimodal=is_media
        )

    def _try_alone(self, piece: _Piece, token_ids: Tensor) -> None:
        try:
            self._splice(torch.zeros_like(token_ids), [piece])
        except Exception as error:
            self._fail(piece.media, piece.item, f"gave embeddings that do not fit: {error!r}")
            piece.embeddings = None


def _failure(modality: str, problem: str) -> Failure:
    """An exception may quote a whole tensor, so the problem is cut short."""
    return Failure(
        f"The request's {modality} {problem[:400]}. Check the request's mm_processor_kwargs."
    )
