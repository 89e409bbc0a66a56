"""The definition of attention without a cache or a causal mask."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional


@dataclass(frozen=True)
class RaggedBatch:
    """The attention metadata of sequences that follow each other without padding."""

    starts: Tensor  # int32 [sequences + 1], in CPU memory


class EncoderOps:
    def plan_encoder_attention(self, starts: NDArray[np.int32], tokens: int) -> RaggedBatch:
        return RaggedBatch(torch.from_numpy(starts))

    def encoder_attention(
        self,
        out: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        plan: RaggedBatch,
        scale: float,
        window: int = 0,
    ) -> None:
        for start, end in pairwise(plan.starts.tolist()):
            visible = None
            if 0 < window < end - start:
                places = torch.arange(end - start, device=query.device)
                visible = (places[:, None] - places).abs() < window
            heads = [x[None, start:end].transpose(1, 2) for x in (query, key, value)]
            attended = functional.scaled_dot_product_attention(
                heads[0], heads[1], heads[2], visible, scale=scale, enable_gqa=True
            )
            out[start:end] = attended[0].transpose(0, 1)
