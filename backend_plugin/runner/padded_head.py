"""Samples on a device that compiles each shape, with the rows padded to a few fixed counts."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from backend_plugin.core.sampling import Draw, Penalties
from backend_plugin.core.transfers import TransferOps
from backend_plugin.runner.buckets import fit
from backend_plugin.runner.head import Head, SampledPart
from backend_plugin.runner.padding import pad, to_cpu, to_device
from backend_plugin.runner.sampler import Row, Sampler
from backend_plugin.runner.sampling.batched import BatchedSampling


class PaddedLogits:
    """Computes logits on the device, and leaves them there."""

    def __init__(
        self,
        compute: Callable[[Tensor], Tensor],
        sizes: Sequence[int],
        transfers: TransferOps,
        device: torch.device,
    ) -> None:
        self._compute, self.sizes, self._device = compute, sizes, device
        self.ops = BatchedSampling()
        self.ops.upload = transfers.upload

    def __call__(self, hidden: Tensor, indices: Sequence[int], on_device: bool) -> Tensor:
        size = fit(len(indices), self.sizes)
        if on_device:
            rows = hidden.index_select(0, self.ops.upload(pad(np.array(indices), size)))
        else:
            rows = to_device(hidden[list(indices)], size, self._device)
        return self._compute(rows).float().contiguous()

    def rehearse(self, hidden: Tensor, size: int, on_device: bool) -> tuple[Tensor, Tensor]:
        """Runs each op that sampling may use on that many rows. Returns tokens and best logits."""
        logits = self(hidden, [0] * size, on_device)
        to_cpu(logits)
        self.ops.mask_logits(logits, {0: np.array([-1], np.int32)})
        self.ops.penalise_logits(logits, {0: Penalties(np.zeros((1, 2), np.int32), 2, 1, 1)})
        return self.ops.choose_tokens(logits, [Draw(1, top_k=1, top_p=0.5, min_p=0.5)])


class PaddedHead(Head):
    """A step is sampled on the CPU if any of its rows needs ops whose shapes vary by request."""

    def __init__(self, on_host: Head, logits: PaddedLogits) -> None:
        super().__init__(on_host.compute_logits, on_host.sampler, on_host.count_nans)
        self._logits, self._on_device = logits, Sampler(logits.ops, on_host.sampler.mode)

    def sample(
        self, hidden: Tensor, indices: list[int], rows: Sequence[Row], only_last: bool
    ) -> Iterator[SampledPart]:
        most = self._logits.sizes[-1]
        if self.count_nans or self.sampler.masked_token_ids or not all(map(_fits_device, rows)):

            def compute(some: Tensor) -> Tensor:
                pieces = (piece.tolist() for piece in some.split(most))
                return torch.cat(
                    [to_cpu(self._logits(hidden, own, only_last))[: len(own)] for own in pieces]
                )

            parts = self._sample_parts(torch.tensor(indices), compute, rows)
            yield from (replace(part, on_host=True) for part in parts)
            return
        for start in range(0, len(rows), most):
            part = slice(start, min(start + most, len(rows)))
            logits = self._logits(hidden, indices[part], only_last)
            yield SampledPart(part, *self._on_device.choose(logits, rows[part]))


def _fits_device(row: Row) -> bool:
    request = row.request
    return not (
        request.sampling.logprobs is not None
        or request.processors
        or request.thinking
        or request.rules.has_biases
        or request.rules.banned(request.token_ids, row.assumed)
    )
