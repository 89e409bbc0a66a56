"""Runs a model's encoder on one image or other item, and checks what comes out."""

from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta

import torch
from torch import Tensor
from vllm.distributed import get_tp_group
from vllm.model_executor.models.interfaces import SupportsMultiModal
from vllm.multimodal.inputs import MultiModalFeatureSpec
from vllm.multimodal.utils import group_and_batch_mm_kwargs

from backend_plugin.compat.patching import rebound
from backend_plugin.core.log import logger
from backend_plugin.host.current import current_device

# A bad item fails at the same line on every rank. If the others have not arrived after this long,
# they are waiting for this rank inside the encoder, and the engine has to stop.
_WAIT_FOR_RANKS = timedelta(seconds=60)


class UnusableItemError(Exception):
    """Its message completes "The image ...". Every tensor-parallel rank raises it, or none."""


class MediaEncoder:
    def __init__(self, model: SupportsMultiModal, device: torch.device) -> None:
        self._device, self._shards = device, get_tp_group()
        # The lambda looks the method up at each call, so that it can be replaced on an instance.
        self._embed = current_device().wrap_model(lambda **inputs: model.embed_multimodal(**inputs))
        # With this flag every rank has the whole encoder, and a call's items are dealt out among
        # them. One item would then fail on one rank, and leave the others waiting for its result.
        if getattr(model, "use_data_parallel", False):
            model.use_data_parallel = False

    def encode(self, item: MultiModalFeatureSpec) -> Tensor:
        """Encodes one item alone, which bounds memory and keeps the result batch-invariant."""
        try:
            ((_, _, inputs),) = group_and_batch_mm_kwargs(
                [(item.modality, item.data)], device=self._device
            )
            with self._without_accelerator():
                (rows,) = self._embed(**inputs)
            problem = _problem_with(rows, item)
        except Exception as error:
            logger.debug("The encoder failed.", exc_info=True)
            problem = f"made the encoder raise {error!r}"
        if self._any_rank(problem is not None):
            raise UnusableItemError(problem or "could not be encoded on another rank")
        return rows

    def _without_accelerator(self) -> AbstractContextManager[None]:
        """On a CPU, an encoder is told that no memory is free, and so takes one frame at a time."""
        if self._device.type != "cpu":
            return nullcontext()
        return rebound("encoder_memory_query", torch.accelerator, get_memory_info=lambda: (0, 0))

    def _any_rank(self, failed: bool) -> bool:
        if self._shards.world_size == 1:
            return failed
        count = torch.tensor([int(failed)])
        summing = torch.distributed.all_reduce(count, group=self._shards.cpu_group, async_op=True)
        summing.wait(*([_WAIT_FOR_RANKS] if failed else []))
        return bool(count)


def _problem_with(rows: Tensor, item: MultiModalFeatureSpec) -> str | None:
    wanted = item.mm_position.get_num_embeds()
    if rows.ndim != 2 or len(rows) != wanted:
        return f"gave embeddings of shape {list(rows.shape)} for {wanted} placeholder tokens"
    if not rows.isfinite().all():
        return "gave embeddings that are NaN or infinite"
    return None
