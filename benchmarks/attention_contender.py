"""Times one implementation of paged attention. `attention.py` runs this, once per contender."""

import sys
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.attention_cases import CASES, HEAD_SIZE, HEADS, KV_HEADS
from benchmarks.comparison import ROTATED_BYTES, Measurement, median_seconds
from benchmarks.contender import serve

_SECONDS_PER_TURN = 0.6
_SCALE = HEAD_SIZE**-0.5


class Ours:
    block_size = 64

    def __init__(self) -> None:
        from backend_plugin.devices.cpu.device import CpuDevice

        self._device = CpuDevice()
        self._device.start(threads=None)
        self.label = str(self._device.describe()["instruction_set"])

    def allocate(self, blocks: int) -> Tensor:
        shape = torch.Size((blocks, KV_HEADS, self.block_size, 2 * HEAD_SIZE))
        return self._device.allocate_cache(shape.numel() * 2).view(torch.bfloat16).view(shape)

    def write(self, cache: Tensor, key: Tensor, value: Tensor, slots: Tensor) -> None:
        torch.ops.backend_plugin.write_kv_cache(cache, key, value, slots)

    def prepare(
        self, out: Tensor, query: Tensor, cache: Tensor, starts: Tensor, lengths: Tensor
    ) -> Callable[[Tensor], None]:
        attend = torch.ops.backend_plugin.paged_attention.default
        return lambda table: attend(
            out, query, cache, table, starts, lengths, _SCALE, 0, 0.0, None, None
        )


class VllmCpu:
    block_size = 128

    def __init__(self) -> None:
        from vllm import _custom_ops
        from vllm.v1.attention.backends.cpu_attn import _get_attn_isa

        self._ops = _custom_ops
        self.label = _get_attn_isa(torch.bfloat16, self.block_size, HEAD_SIZE)

    def allocate(self, blocks: int) -> Tensor:
        return torch.zeros(blocks, KV_HEADS, 2 * self.block_size, HEAD_SIZE, dtype=torch.bfloat16)

    def write(self, cache: Tensor, key: Tensor, value: Tensor, slots: Tensor) -> None:
        self._ops.cpu_attn_reshape_and_cache(key, value, *cache.chunk(2, 2), slots, self.label)

    def prepare(
        self, out: Tensor, query: Tensor, cache: Tensor, starts: Tensor, lengths: Tensor
    ) -> Callable[[Tensor], None]:
        # vLLM plans once per step, for all layers, so the plan is left out of its time.
        shape = (len(lengths), HEADS, KV_HEADS, HEAD_SIZE)
        plan = self._ops.cpu_attn_get_scheduler_metadata(
            *shape, lengths, torch.bfloat16, starts, True, -1, self.label, True
        )
        tensors = (query, *cache.chunk(2, 2), out, starts, lengths)
        return lambda table: self._ops.cpu_attention_with_kv_cache(
            *tensors, _SCALE, True, None, -1, table, 0.0, plan, None
        )


def measure(implementation: Ours | VllmCpu, case_name: str) -> Measurement:
    case, size = CASES[case_name], implementation.block_size
    torch.manual_seed(0)
    query = torch.randn(case.requests * case.new_tokens, HEADS, HEAD_SIZE).bfloat16()
    key, value = torch.randn(2, case.requests * case.seq_len, KV_HEADS, HEAD_SIZE).bfloat16()
    copies, columns = -(-ROTATED_BYTES // case.read_bytes), -(-case.seq_len // size)
    tables = torch.randperm(copies * case.requests * columns).view(copies, case.requests, columns)
    cache, positions = implementation.allocate(tables.numel()), torch.arange(case.seq_len)
    for table in tables:
        slots = table[:, positions // size] * size + positions % size
        implementation.write(cache, key, value, slots.flatten())

    out = torch.empty_like(query)
    starts = torch.arange(case.requests + 1, dtype=torch.int32) * case.new_tokens
    lengths = torch.full((case.requests,), case.seq_len, dtype=torch.int32)
    attend = implementation.prepare(out, query, cache, starts, lengths)
    rotation = list(tables.int())
    attend(rotation[-1])
    seconds = median_seconds(lambda turn: attend(rotation[turn % copies]), _SECONDS_PER_TURN, 3)

    last = slice(-case.seq_len, None)
    exact = _float32_attention(query[-case.new_tokens :], key[last], value[last])
    error = (out[-case.new_tokens :] - exact).norm() / exact.norm()
    return {"seconds": seconds, "error": float(error), "label": implementation.label}


def _float32_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    visible = torch.ones(len(query), len(key), dtype=torch.bool).tril(len(key) - len(query))
    query, key, value = (tensor.float().transpose(0, 1)[None] for tensor in (query, key, value))
    out = scaled_dot_product_attention(query, key, value, visible, enable_gqa=True)
    return out[0].transpose(0, 1)


if __name__ == "__main__":
    serve(lambda: partial(measure, Ours() if sys.argv[1] == "ours" else VllmCpu()))
