"""Attention on torch_npu: one fused op from CANN 8.3, and three ATB ops before it."""

import torch
from torch import Tensor

from backend_plugin.compat.patching import gate_is_open
from backend_plugin.core.ops import AttentionOptions
from backend_plugin.core.plan import DeviceMetadata, GroupPlan, StepPlan
from backend_plugin.devices.npu.attention_metadata import AttentionMetadata, KernelInputs
from backend_plugin.devices.npu.base import (
    HALF_PRECISION,
    KERNEL_BLOCK,
    VendorOps,
    takes_plain_path,
)
from backend_plugin.devices.reference.attention import Cache, PagedBatch

# The documentation promises only 128 for a paged cache. Newer runtimes take the others too.
FUSED_HEAD_SIZES = (64, 128, 192, 256)
SINK_HEAD_SIZES = (64, 128)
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
        scatters = self.trials["scatter_write"]
        atb = self.trials["atb"] and key.dtype in HALF_PRECISION and key.shape == value.shape
        obstacle = block_obstacle(plan)
        if not (obstacle or scatters or atb):
            obstacle = f"a CANN that has no op to store such {key.dtype} rows"
        if takes_plain_path("the cache write", obstacle):
            for part, rows in zip(cache, (key, value), strict=True):
                part.flatten(0, 1).index_copy_(0, plan.slots.long(), rows)
            return
        arguments = (key.contiguous(), value.contiguous(), *in_kernel_blocks(cache), plan.slots)
        if scatters:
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
        obstacle = block_obstacle(plan) or _layer_obstacle(query, cache, options)
        if not obstacle:
            step = plan.for_window(options.window)
            sinks = options.sinks is not None
            obstacle = (
                self._fused_obstacle(query, step, sinks)
                if fused
                else self._atb_obstacle(query, sinks)
            )
        if takes_plain_path("attention", obstacle):
            super().paged_attention(out, query, cache, self._plain(plan), options)
        elif fused:
            self._attend_fused(out, query.contiguous(), cache, step, options)
        else:
            result = out if out.is_contiguous() else out.new_empty(out.shape)
            self._attend_atb(result, query.contiguous(), cache, plan, step, options.scale)
            if result is not out:
                out.copy_(result)

    def _plain(self, plan: AttentionMetadata) -> PagedBatch:
        if plan.plain is None:
            plan.plain = super().plan_attention(plan.step, plan.group)
        return plan.plain

    def _fused_obstacle(self, query: Tensor, step: KernelInputs, has_sinks: bool) -> str | None:
        size = query.shape[2]
        if has_sinks and (size not in SINK_HEAD_SIZES or query.dtype != torch.bfloat16):
            return f"attention sinks on {query.dtype} heads of {size}"
        if has_sinks:
            return self.failed(f"sinks_{size}")
        if not self.trials.get(f"head_{size}"):
            return f"a head size of {size}"
        if step.window and not self.trials["fused_window"]:
            return "a CANN whose sliding window is not the model's"
        return None

    def _atb_obstacle(self, query: Tensor, has_sinks: bool) -> str | None:
        if has_sinks:
            return "attention sinks on a CANN before 8.3"
        if not self.trials["atb"]:
            return "a CANN before 8.3 without the NNAL package"
        return None if query.shape[2] in _ATB_HEAD_SIZES else f"a head size of {query.shape[2]}"

    def _attend_fused(
        self,
        out: Tensor,
        query: Tensor,
        cache: Cache,
        step: KernelInputs,
        options: AttentionOptions,
    ) -> None:
        keys, values = in_kernel_blocks(cache)
        for call in step.fused_calls(len(keys)):
            tensors = query[call.tokens], keys.flatten(2), values.flatten(2)
            common = {
                "atten_mask": step.mask(torch.int8),
                "block_table": call.block_table,
                "block_size": KERNEL_BLOCK,
                "num_key_value_heads": keys.shape[2],
                "input_layout": "TND",
                **window_arguments(step.window),
            }
            if options.sinks is None:
                out[call.tokens], _ = self.torch_npu.npu_fused_infer_attention_score(
                    *tensors,
                    actual_seq_lengths=call.query_ends,
                    actual_seq_lengths_kv=call.seq_lens,
                    num_heads=query.shape[1],
                    scale=options.scale,
                    **common,
                )
            else:
                out[call.tokens], _ = self.torch_npu.npu_fused_infer_attention_score_v2(
                    *tensors,
                    learnable_sink=options.sinks.bfloat16(),
                    actual_seq_qlen=call.query_ends,
                    actual_seq_kvlen=call.seq_lens,
                    num_query_heads=query.shape[1],
                    softmax_scale=options.scale,
                    **common,
                )

    def _attend_atb(
        self,
        out: Tensor,
        query: Tensor,
        cache: Cache,
        plan: AttentionMetadata,
        step: KernelInputs,
        scale: float,
    ) -> None:
        keys, values = in_kernel_blocks(cache)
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


def window_arguments(window: int) -> dict[str, int]:
    """For fused attention. Both modes align a request's last query with its last key."""
    if window:
        return {"sparse_mode": 4, "pre_tokens": window - 1, "next_tokens": 0}
    return {"sparse_mode": 3}


def in_kernel_blocks(cache: Cache) -> list[Tensor]:
    """View the cache in the ops' block size, since a hybrid model's blocks are much larger.

    A slot has the same number in both views.
    """
    return [part.view(-1, KERNEL_BLOCK, *part.shape[2:]) for part in cache]


def block_obstacle(plan: AttentionMetadata) -> str | None:
    size = plan.group.block_size
    return f"a block size of {size}" if size % KERNEL_BLOCK else None


def _layer_obstacle(query: Tensor, cache: Cache, options: AttentionOptions) -> str | None:
    heads, (kv_heads, size) = query.shape[1], cache[0].shape[2:]
    if query.dtype not in HALF_PRECISION:
        return f"the dtype {query.dtype}"
    if options.soft_cap or options.alibi_slopes is not None:
        return "a soft cap or ALiBi"
    if cache[1].shape[3] != size:
        return "keys and values of different sizes"
    if (
        heads > _MOST_HEADS
        or heads > kv_heads * _MOST_HEADS_PER_KV_HEAD
        or kv_heads * size > _WIDEST_CACHE_ROW
    ):
        return f"{heads} heads over {kv_heads} KV heads"
    return None
