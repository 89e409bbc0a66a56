"""Attention on torch_npu: one fused op from CANN 8.3, and three ATB ops before it."""

import torch
from torch import Tensor

from backend_plugin.compat.patching import gate_is_open
from backend_plugin.core.ops import AttentionOptions
from backend_plugin.core.plan import DeviceMetadata, GroupPlan, StepPlan
from backend_plugin.devices.npu.attention_metadata import AttentionMetadata, KernelInputs
from backend_plugin.devices.npu.base import HALF_PRECISION, VendorOps, takes_plain_path
from backend_plugin.devices.npu.trials import KERNEL_BLOCK, window_arguments
from backend_plugin.devices.reference.attention import Cache, PagedBatch

_MOST_HEADS = 256
_MOST_HEADS_PER_KV_HEAD = 64
_WIDEST_CACHE_ROW = 65535
# No limits were found for the ATB ops, so these are our own: the sizes of common models.
_ATB_HEAD_SIZES = range(32, 257, 16)


class NpuAttentionOps(VendorOps):
    """A cache is a pair of tensors, keys and values, each [blocks, block_size, kv_heads, size]."""

    def plan_attention(self, step: StepPlan, group: GroupPlan) -> DeviceMetadata:
        return AttentionMetadata(step.seen_by(group), group, self.device)

    def write_kv_cache(
        self, cache: Cache, key: Tensor, value: Tensor, plan: DeviceMetadata
    ) -> None:
        support = self.support
        atb = support.atb and key.dtype in HALF_PRECISION and key.shape == value.shape
        obstacle = _block_obstacle(plan)
        if not (obstacle or support.scatter_write or atb):
            obstacle = f"a CANN that has no op to store such {key.dtype} rows"
        if takes_plain_path("the cache write", obstacle):
            super().write_kv_cache(cache, key, value, self._plain(plan))
            return
        arguments = (key.contiguous(), value.contiguous(), *_in_kernel_blocks(cache), plan.slots)
        if support.scatter_write:
            self.torch_npu.npu_scatter_pa_kv_cache(*arguments, cache_mode="Norm")
        else:
            self.torch_npu._npu_reshape_and_cache(*arguments)

    def paged_attention(
        self,
        out: Tensor,
        query: Tensor,
        cache: Cache,
        plan: DeviceMetadata,
        options: AttentionOptions,
    ) -> None:
        fused = gate_is_open("compressed_splitfuse_mask")
        obstacle = _block_obstacle(plan) or _layer_obstacle(query, cache, options)
        if not obstacle:
            step = plan.for_window(options.window)
            obstacle = self._fused_obstacle(query, step) if fused else self._atb_obstacle(query)
        if takes_plain_path("attention", obstacle):
            super().paged_attention(out, query, cache, self._plain(plan), options)
        elif fused:
            self._attend_fused(out, query.contiguous(), cache, step, options.scale)
        else:
            result = out if out.is_contiguous() else out.new_empty(out.shape)
            self._attend_atb(result, query.contiguous(), cache, plan, step, options.scale)
            if result is not out:
                out.copy_(result)

    def write_latent_cache(self, cache: Tensor, latent: Tensor, plan: DeviceMetadata) -> None:
        super().write_latent_cache(cache, latent, self._plain(plan))

    def latent_attention(
        self, query: Tensor, cache: Tensor, plan: DeviceMetadata, scale: float, value_size: int
    ) -> Tensor:
        takes_plain_path("attention", "a latent cache")
        return super().latent_attention(query, cache, self._plain(plan), scale, value_size)

    def _plain(self, plan: AttentionMetadata) -> PagedBatch:
        if plan.plain is None:
            plan.plain = super().plan_attention(plan.step, plan.group)
        return plan.plain

    def _fused_obstacle(self, query: Tensor, step: KernelInputs) -> str | None:
        if query.shape[2] not in self.support.fused_head_sizes:
            return f"a head size of {query.shape[2]}"
        if step.window and not self.support.fused_window:
            return "a CANN whose sliding window is not the model's"
        return None

    def _atb_obstacle(self, query: Tensor) -> str | None:
        if not self.support.atb:
            return "a CANN before 8.3 without the NNAL package"
        return None if query.shape[2] in _ATB_HEAD_SIZES else f"a head size of {query.shape[2]}"

    def _attend_fused(
        self, out: Tensor, query: Tensor, cache: Cache, step: KernelInputs, scale: float
    ) -> None:
        keys, values = _in_kernel_blocks(cache)
        for call in step.fused_calls(len(keys)):
            out[call.tokens] = self.torch_npu.npu_fused_infer_attention_score(
                query[call.tokens],
                keys.flatten(2),
                values.flatten(2),
                atten_mask=step.mask(torch.int8),
                actual_seq_lengths=call.query_ends,
                actual_seq_lengths_kv=call.seq_lens,
                block_table=call.block_table,
                block_size=KERNEL_BLOCK,
                num_heads=query.shape[1],
                num_key_value_heads=keys.shape[2],
                scale=scale,
                input_layout="TND",
                **window_arguments(step.window),
            )[0]

    def _attend_atb(
        self,
        out: Tensor,
        query: Tensor,
        cache: Cache,
        plan: AttentionMetadata,
        step: KernelInputs,
        scale: float,
    ) -> None:
        keys, values = _in_kernel_blocks(cache)
        counts, seq_lens = step.lengths_on_cpu
        common = {
            "query": query,
            "num_heads": query.shape[1],
            "num_kv_heads": keys.shape[2],
            "scale_value": scale,
            "out": out,
        }
        if step.only_prefills:
            # Read back, because a layer that shares another's cache has no keys of its own.
            key, value = (part.flatten(0, 1).index_select(0, plan.slots) for part in (keys, values))
            self.torch_npu._npu_flash_attention(
                key=key, value=value, mask=step.prefill_mask(query.dtype), seq_len=counts, **common
            )
            return
        common.update(
            key_cache=keys, value_cache=values, block_table=step.block_table, context_lens=seq_lens
        )
        if step.only_decodes and not step.window:
            self.torch_npu._npu_paged_attention(**common)
        else:
            self.torch_npu._npu_paged_attention_splitfuse(
                mask=step.mask(query.dtype), seq_len=counts, **common
            )


def _in_kernel_blocks(cache: Cache) -> list[Tensor]:
    """View the cache in the ops' block size, since a hybrid model's blocks are much larger.

    A slot has the same number in both views.
    """
    return [part.view(-1, KERNEL_BLOCK, *part.shape[2:]) for part in cache]


def _block_obstacle(plan: AttentionMetadata) -> str | None:
    size = plan.group.block_size
    return f"a block size of {size}" if size % KERNEL_BLOCK else None


def _layer_obstacle(query: Tensor, cache: Cache, options: AttentionOptions) -> str | None:
    heads, (kv_heads, size) = query.shape[1], cache[0].shape[2:]
    if query.dtype not in HALF_PRECISION:
        return f"the dtype {query.dtype}"
    if options.soft_cap or options.sinks is not None or options.alibi_slopes is not None:
        return "a soft cap, attention sinks or ALiBi"
    if cache[1].shape[3] != size:
        return "keys and values of different sizes"
    if (
        heads > _MOST_HEADS
        or heads > kv_heads * _MOST_HEADS_PER_KV_HEAD
        or kv_heads * size > _WIDEST_CACHE_ROW
    ):
        return f"{heads} heads over {kv_heads} KV heads"
    return None
