"""The attention of image and audio encoders, on the same op as that of text encoders."""

from functools import cache

import numpy as np
from torch import Tensor
from vllm.model_executor.layers.attention import MMEncoderAttention

from backend_plugin.host.current import current_device
from backend_plugin.host.layers.base import OnDevice, substitute


class PluginMediaAttention(OnDevice, MMEncoderAttention):
    def forward_oot(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cu_seqlens: Tensor | None = None,
        max_seqlen: Tensor | None = None,
        sequence_lengths: Tensor | None = None,
    ) -> Tensor:
        """The tensors are [batch, tokens, ...]. `cu_seqlens` divides the tokens into sequences."""
        if not self._fits_op(query, key, value):
            return self.forward_native(query, key, value, cu_seqlens, max_seqlen, sequence_lengths)
        batch, tokens = query.shape[:2]
        own = np.array([0] if cu_seqlens is None else cu_seqlens.tolist()[:-1])
        firsts = (np.arange(batch)[:, None] * tokens + own).ravel()
        starts = np.append(firsts, batch * tokens).astype(np.int32)
        out = query.new_empty(query.shape)
        flat, query, key, value = (
            x.reshape(batch * tokens, -1, self.head_size) for x in (out, query, key, value)
        )
        plan = self.ops.plan_encoder_attention(starts, batch * tokens)
        self.ops.encoder_attention(flat, query, key, value, plan, self.scale)
        return out

    def _fits_op(self, query: Tensor, key: Tensor, value: Tensor) -> bool:
        capabilities = current_device().capabilities
        return (
            capabilities.fast_encoder_ops
            and self.head_size % capabilities.head_size_multiple == 0
            and query.shape[1] == key.shape[1]  # a resampler has fewer queries than keys
            and query.numel() > 0
            and all(x.stride(-1) == 1 for x in (query, key, value))
        )


def register_media_attention() -> None:
    substitute(MMEncoderAttention, PluginMediaAttention)


@cache
def register_whisper_attention() -> None:
    """vLLM looks replacements up by exact class name, and Whisper has a subclass."""
    from vllm.model_executor.models.whisper import WhisperEncoderAttention

    bases = (PluginMediaAttention, WhisperEncoderAttention)
    substitute(WhisperEncoderAttention, type("PluginWhisperEncoderAttention", bases, {}))
