"""Top-k and top-p."""

import math

import torch

from tests.npu.pretend_cann.kernels.limits import FLOATS, require, require_dtype


class SamplingKernels:
    def npu_top_k_top_p(self, logits, p, k=None):
        require_dtype(FLOATS, logits, p)
        require(
            p.shape == logits.shape[:1] and p.min() >= 0 and p.max() <= 1, "a share for each row"
        )
        values, order = logits.sort(dim=1, stable=True)
        if k is not None:
            require_dtype((torch.int32,), k)
            require(k.min() >= 1 and k.max() <= min(1024, logits.shape[1]), "k from 1 to 1024")
            least = values.gather(1, logits.shape[1] - k[:, None].long())
            values = values.masked_fill(values < least, -math.inf)
        is_dropped = values.softmax(1).cumsum(1) <= 1 - p[:, None]
        is_dropped[:, -1] = False
        return torch.empty_like(logits).scatter(1, order, values.masked_fill(is_dropped, -math.inf))
