"""Sampling on the chip, with the vendor's op for top-k and top-p."""

import math
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from backend_plugin.core.sampling import Draw
from backend_plugin.devices.npu.base import VendorOps, takes_plain_path
from backend_plugin.runner.sampling.batched import BatchedSampling

_LARGEST_TOP_K = 1024


class NpuSamplingOps(BatchedSampling, VendorOps):
    def least_kept(self, cooled: Tensor, draws: Sequence[Draw]) -> Tensor:
        """The op takes a count for every row or for none, so other batches are sorted by torch."""
        counts = [draw.top_k for draw in draws if draw.temperature]
        most = min(_LARGEST_TOP_K, cooled.shape[1])
        fits = not any(counts) or all(0 < count <= most for count in counts)
        if not fits or takes_plain_path("top-k and top-p", self.failed("top_k_top_p")):
            return super().least_kept(cooled, draws)
        top_p = self.upload(np.array([draw.top_p for draw in draws], np.float32))
        top_k = np.array([draw.top_k if draw.temperature else 1 for draw in draws], np.int32)
        kept = self.torch_npu.npu_top_k_top_p(
            cooled, top_p, self.upload(top_k) if any(counts) else None
        )
        # The op splits a tie at the edge of top-p. Taking only its bound keeps the whole tie.
        return kept.masked_fill_(kept == -math.inf, 0).amin(1, keepdim=True)
