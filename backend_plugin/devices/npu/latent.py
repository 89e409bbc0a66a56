"""Latent attention (MLA) on the fused op. Its cache is a pair: the latents, and the rotary keys."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from backend_plugin.compat.patching import gate_is_open
from backend_plugin.core.ops import AttentionOptions
from backend_plugin.core.plan import DeviceMetadata
from backend_plugin.devices.npu.attention import NpuAttentionOps, block_obstacle, in_kernel_blocks
from backend_plugin.devices.npu.attention_metadata import AttentionMetadata
from backend_plugin.devices.npu.base import HALF_PRECISION, KERNEL_BLOCK, takes_plain_path

LATENT_SIZES = (512, 64)
SHORT_QUERY = 16  # some editions of the documentation allow a request no more tokens
_MOST_HEADS = 128


class NpuLatentOps(NpuAttentionOps):
    def write_latent_cache(self, cache: Any, latent: Tensor, plan: DeviceMetadata) -> None:
        own, rotary = latent[:, None].tensor_split([cache[0].shape[3]], 2)
        self.write_kv_cache(cache, own, rotary, plan)

    def latent_attention(
        self, query: Tensor, cache: Any, plan: DeviceMetadata, scale: float, value_size: int
    ) -> Tensor:
        if takes_plain_path("latent attention", self._latent_obstacle(query, cache, plan)):
            out = query.new_empty(*query.shape[:2], value_size)
            parts: Any = _WholeKeys(*cache), cache[0]
            self._attend_in_pieces(out, query, parts, self._plain(plan), AttentionOptions(scale))
            return out
        heads, step = query.shape[1], plan.for_window(0)
        if missing := (1 << (heads - 1).bit_length()) - heads:  # the op takes a power of two
            query = functional.pad(query, (0, 0, 0, missing))
        latents, rotary_keys = (part.flatten(2) for part in in_kernel_blocks(cache))
        outs = [
            self.torch_npu.npu_fused_infer_attention_score(
                query[call.tokens, :, :value_size].contiguous(),
                latents,
                latents,
                query_rope=query[call.tokens, :, value_size:].contiguous(),
                key_rope=rotary_keys,
                atten_mask=step.mask(torch.int8),
                actual_seq_lengths=call.query_ends,
                actual_seq_lengths_kv=call.seq_lens,
                block_table=call.block_table,
                block_size=KERNEL_BLOCK,
                num_heads=query.shape[1],
                num_key_value_heads=1,
                scale=scale,
                input_layout="TND",
                sparse_mode=3,
            )[0]
            for call in step.fused_calls(len(latents))
        ]
        return (outs[0] if len(outs) == 1 else torch.cat(outs))[:, :heads]

    def _latent_obstacle(self, query: Tensor, cache: Any, plan: AttentionMetadata) -> str | None:
        sizes = tuple(part.shape[3] for part in cache)
        if query.dtype not in HALF_PRECISION:
            return f"the dtype {query.dtype}"
        if sizes != LATENT_SIZES or query.shape[1] > _MOST_HEADS:
            return f"{query.shape[1]} heads on a latent of {sizes[0]} + {sizes[1]}"
        if not gate_is_open("compressed_splitfuse_mask"):
            return "a CANN before 8.3"
        is_short = plan.for_window(0).longest_query <= SHORT_QUERY
        return block_obstacle(plan) or self.failed(
            "latent_decode" if is_short else "latent_prompts"
        )


class _WholeKeys:
    """Joins the two parts of the rows that the plain path reads, and not of the whole cache."""

    def __init__(self, latents: Tensor, rotary_keys: Tensor) -> None:
        self._parts, self.shape = (latents, rotary_keys), latents.shape

    def __getitem__(self, rows: tuple[Tensor, Tensor]) -> Tensor:
        return torch.cat([part[rows] for part in self._parts], -1)
