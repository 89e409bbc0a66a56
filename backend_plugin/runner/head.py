"""From a pass's hidden states to a token for each row, without waiting for the device."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from backend_plugin.core.transfers import TransferOps
from backend_plugin.runner.sampler import Row, Sampler
from backend_plugin.runner.sampling.logit_parts import logits_in_parts
from backend_plugin.runner.sampling.logprobs import Logprobs


@dataclass(frozen=True)
class SampledPart:
    """What sampling gave for neighbouring rows. The two tensors may end in padding."""

    rows: slice
    tokens: Tensor
    best_logits: Tensor  # after the requests' rules
    logprobs: Logprobs | None = None
    nans: Sequence[int] = ()  # empty unless they are counted
    on_host: bool = False  # true if the tensors are in CPU memory, beside a device that is not


@dataclass
class Head:
    compute_logits: Callable[[Tensor], Tensor]  # must return float32
    sampler: Sampler
    count_nans: bool = False
    transfers: TransferOps | None = None  # given where an upload by torch would make the host wait

    def sample(
        self, hidden: Tensor, indices: list[int], rows: Sequence[Row], only_last: bool
    ) -> Iterator[SampledPart]:
        """`indices` has each row's place in `hidden`. `ForwardPass` explains `only_last`."""
        if len(indices) < len(hidden):
            upload = self.transfers.upload if self.transfers else torch.from_numpy
            hidden = hidden[upload(np.array(indices))]
        return self._sample_parts(hidden, self.compute_logits, rows)

    def _sample_parts(
        self, inputs: Tensor, compute_logits: Callable[[Tensor], Tensor], rows: Sequence[Row]
    ) -> Iterator[SampledPart]:
        joined = {index for index, row in enumerate(rows) if row.assumed and row.request.processors}
        for part, logits in logits_in_parts(inputs, compute_logits, joined):
            nans = logits.isnan().sum(1, dtype=torch.int32).tolist() if self.count_nans else ()
            yield SampledPart(part, *self.sampler.choose(logits, rows[part]), nans)
