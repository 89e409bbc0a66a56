"""CPU kernels behind torch_npu's real schemas.

The schemas check names and types, and little else. So each kernel first checks the limits in the
vendor's documentation, and then computes the documented formula. None uses the plugin's code.
"""

import math
from collections import Counter
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

import torch
from torch.nn import functional

HALF = (torch.bfloat16, torch.float16)
UNLIMITED = 2**31 - 1


class BeyondLimits(RuntimeError):
    """As CANN, a kernel refuses with a RuntimeError."""


def require(condition, limit):
    if not condition:
        raise BeyondLimits(limit)


def require_contiguous(*tensors):
    require(all(tensor.is_contiguous() for tensor in tensors), "contiguous tensors")


def require_dtype(dtypes, *tensors):
    found = {tensor.dtype for tensor in tensors}
    require(len(found) == 1 and found <= set(dtypes), f"one dtype among {dtypes}, not {found}")


@dataclass
class Kernels:
    """The defaults are the strictest reading of the documentation."""

    cann: str = "8.3.RC1"
    chip: str = "Ascend910B3"
    fused_head_sizes: tuple = (128,)
    any_decay: bool = False
    absent: tuple = ()  # ops that this build of CANN lacks
    # Two readings of the window that the sources leave open.
    window_slack: int = 0
    decode_ignores_window: bool = False
    calls: Counter = field(default_factory=Counter)

    def npu_rms_norm(self, x, gamma, epsilon=1e-6):
        require_dtype((*HALF, torch.float32), x, gamma)
        require(gamma.shape == x.shape[-1:], "a weight as long as the last axis")
        scale = (x.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
        return (x.float() * scale * gamma.float()).to(x.dtype), scale

    def npu_add_rms_norm(self, x1, x2, gamma, epsilon=1e-6):
        require(x1.numel() and x1.shape == x2.shape and x1.dtype == x2.dtype, "equal, full inputs")
        return *self.npu_rms_norm(x1 + x2, gamma, epsilon), x1 + x2

    def npu_swiglu(self, x, dim=-1):
        require_contiguous(x)
        require(x.numel() and x.shape[dim] % 2 == 0, "two halves that are not empty")
        gate, up = x.float().chunk(2, dim)
        return (functional.silu(gate) * up).to(x.dtype)

    def npu_mrope(
        self, positions, query, key, table, head_size, *, mrope_section=None, rotary_mode="half"
    ):
        require_dtype((*HALF, torch.float32), query, key, table)
        require(positions.dim() == 1 and query.dim() == key.dim() == 2, "flat heads")
        require(mrope_section in (None, [0, 0, 0]), "no sections for plain RoPE")
        require(rotary_mode in ("half", "interleaved"), "a known rotary mode")
        size, multiple = table.shape[1], 32 if query.dtype in HALF else 16
        require(size <= head_size and not size % multiple and not head_size % multiple, "alignment")
        cos, sin = table[positions].float()[:, None].chunk(2, -1)

        def rotate(x):
            heads = x.float().unflatten(1, (-1, head_size))
            axis, shape = (-2, (2, -1)) if rotary_mode == "half" else (-1, (-1, 2))
            a, b = heads[..., :size].unflatten(-1, shape).unbind(axis)
            turned = torch.stack([a * cos - b * sin, b * cos + a * sin], axis).flatten(-2)
            return torch.cat([turned, heads[..., size:]], -1).flatten(1).to(x.dtype)

        return rotate(query), rotate(key)

    def npu_scatter_pa_kv_cache(self, key, value, keys, values, slots, *, cache_mode="PA_NZ"):
        require(cache_mode == "Norm", "the Norm mode for a cache that is not tiled")
        require_dtype((*HALF, torch.float32), key, value, keys, values)
        require_dtype((torch.int32, torch.int64), slots)
        _store(key, value, keys, values, slots)

    def _npu_reshape_and_cache(self, key, value, keys, values, slots):
        require_dtype(HALF, key, value, keys, values)
        require_dtype((torch.int32,), slots)
        _store(key, value, keys, values, slots)

    def npu_fused_infer_attention_score(
        self,
        query,
        key,
        value,
        *,
        atten_mask,
        actual_seq_lengths,
        actual_seq_lengths_kv,
        block_table,
        block_size,
        input_layout="BSH",
        num_heads=1,
        num_key_value_heads=0,
        scale=1.0,
        sparse_mode=0,
        pre_tokens=UNLIMITED,
        next_tokens=UNLIMITED,
    ):
        require(tuple(map(int, self.cann.split(".")[:2])) >= (8, 3), "CANN 8.3 for paged TND")
        require(input_layout == "TND" and query.dim() == key.dim() == 3, "the paged TND form")
        require(query.shape[2] in self.fused_head_sizes, f"a head size in {self.fused_head_sizes}")
        require(key.shape == value.shape and key.shape[2] <= 65535, "like caches, not too wide")
        require(block_size == key.shape[1] and block_size in range(128, 513, 128), "the block size")
        require(sparse_mode in (3, 4), "a mode that aligns the last query with the last key")
        require_dtype((torch.bool, torch.int8, torch.uint8), atten_mask)
        require_contiguous(atten_mask)
        require(atten_mask.shape == (2048, 2048), "the compressed mask")
        # The kernel reads tiles along the diagonal.
        tile = torch.ones(128, 128, dtype=torch.bool).triu(1)
        require(torch.equal(atten_mask[:128, :128].bool(), tile), "ones above the diagonal")
        counts = [stop - start for start, stop in pairwise([0, *actual_seq_lengths])]
        require(len(counts) <= 4096, "at most 4096 sequences")
        blocks = sum(math.ceil(length / block_size) for length in actual_seq_lengths_kv)
        require(blocks <= len(key), "no more blocks in a batch than in the cache")
        kv_heads = num_key_value_heads or num_heads
        require(key.shape[2] == kv_heads * query.shape[2], "rows of all KV heads")
        if sparse_mode == 3 or (self.decode_ignores_window and max(counts) == 1):
            pre_tokens, next_tokens = UNLIMITED, 0

        def bias(first_row, count, length):
            behind = torch.arange(length - count, length)[:, None] - torch.arange(length)
            seen = (behind <= pre_tokens + self.window_slack) & (-behind <= next_tokens)
            return torch.where(seen, 0, -math.inf)

        caches = (part.unflatten(2, (kv_heads, -1)) for part in (key, value))
        rows = _paged_rows(*caches, block_table, actual_seq_lengths_kv)
        return _attend(query, rows, counts, num_heads, kv_heads, scale, bias), torch.zeros(1)

    def _npu_paged_attention(
        self, query, keys, values, kv_heads, heads, scale, block_table, context_lens, out
    ):
        rows = _paged_rows(keys, values, block_table, _host_lengths(context_lens))
        _put(out, _attend(query, rows, [1] * len(rows), heads, kv_heads, scale, lambda *_: 0))

    def _npu_paged_attention_splitfuse(
        self, query, keys, values, table, context_lens, mask, seq_len, kv_heads, heads, scale, out
    ):
        lengths = _host_lengths(context_lens)
        _check_mask(mask, query, (len(query), max(lengths)), hidden_in_bfloat16=-10000)

        def bias(first_row, count, length):
            return mask[first_row : first_row + count, :length]

        rows = _paged_rows(keys, values, table, lengths)
        _put(out, _attend(query, rows, _host_lengths(seq_len), heads, kv_heads, scale, bias))

    def _npu_flash_attention(self, query, key, value, mask, seq_len, scale, heads, kv_heads, out):
        lengths = _host_lengths(seq_len)
        require_contiguous(key, value)
        _check_mask(mask, query, (max(lengths),) * 2, hidden_in_bfloat16=1)

        def bias(first_row, count, length):
            return torch.where(mask[:count, :length] == 0, 0, -math.inf)

        rows = list(zip(key.split(lengths), value.split(lengths), strict=True))
        _put(out, _attend(query, rows, lengths, heads, kv_heads, scale, bias))

    def npu_recurrent_gated_delta_rule(
        self, query, key, value, state, *, beta, scale, actual_seq_lengths, ssm_state_indices, g
    ):
        spans = _check_delta(query, key, value, state, beta, g, actual_seq_lengths)
        require_dtype((torch.bfloat16,), state)
        require_dtype((torch.int32,), ssm_state_indices)
        require(all(stop - start <= 8 for start, stop in spans), "at most 8 tokens in a sequence")
        require(value.shape[1] <= 256 and max(state.shape[2:]) <= 512, "the heads' limits")
        slots, out = ssm_state_indices.tolist(), torch.empty_like(value)
        require(len(slots) == len(value) <= len(state), "a state for each token")
        require(min(slots) >= 0 and max(slots) < len(state), "indices within the states")
        for start, stop in spans:
            memory = state[slots[start]].float()
            for t in range(start, stop):
                memory, out[t] = _delta(memory, query[t], key[t], value[t], beta[t], g[t], scale)
                state[slots[t]] = memory
        return out

    def npu_chunk_gated_delta_rule(
        self, query, key, value, *, beta, initial_state, actual_seq_lengths, scale, g
    ):
        spans = _check_delta(query, key, value, initial_state, beta, g, actual_seq_lengths)
        wide = (torch.float32,) if self.chip.startswith("Ascend950") else ()
        require_dtype((torch.bfloat16, *wide), initial_state)
        require(value.shape[1] <= 64 and initial_state.shape[2:] == (128, 128), "the heads' limits")
        require(len(initial_state) == len(spans), "a state for each sequence")
        require(self.any_decay or g.min() >= -1, "g in [-1, 0]")
        out, final = torch.empty_like(value), torch.empty_like(initial_state)
        for index, (start, stop) in enumerate(spans):
            memory = initial_state[index].float()
            for t in range(start, stop):
                memory, out[t] = _delta(memory, query[t], key[t], value[t], beta[t], g[t], scale)
            final[index] = memory
        return out, final


def _store(key, value, keys, values, slots):
    require_contiguous(key, value, keys, values, slots)
    require(key.dim() == 3 and keys.dim() == 4 and slots.shape == key.shape[:1], "a slot per row")
    require(key.shape[1:] == keys.shape[2:] and value.shape[1:] == values.shape[2:], "like heads")
    require(len(slots.unique()) == len(slots), "unique slots")
    require(slots.min() >= 0 and slots.max() < len(keys) * keys.shape[1], "slots within the cache")
    keys.flatten(0, 1)[slots], values.flatten(0, 1)[slots] = key, value


def _host_lengths(lengths):
    require_dtype((torch.int32,), lengths)
    return lengths.tolist()


def _check_mask(mask, query, shape, hidden_in_bfloat16):
    require_contiguous(mask)
    require(mask.shape == shape and mask.dtype == query.dtype, f"a {shape} mask in the same dtype")
    hidden = hidden_in_bfloat16 if mask.dtype == torch.bfloat16 else -math.inf
    require(((mask == 0) | (mask == mask.new_tensor(hidden))).all(), f"0 or {hidden} in the mask")


def _paged_rows(keys, values, block_table, lengths):
    require_contiguous(keys, values, block_table)
    require_dtype((torch.int32,), block_table)
    require(keys.dim() == 4 and keys.shape[1] == 128, "blocks of 128 tokens")
    require(len(block_table) == len(lengths), "a row of blocks for each sequence")
    require(max(lengths) <= block_table.shape[1] * 128, "blocks for each sequence's length")
    require(block_table.min() >= 0 and block_table.max() < len(keys), "blocks within the cache")
    return [
        tuple(part[blocks].flatten(0, 1)[:length] for part in (keys, values))
        for blocks, length in zip(block_table, lengths, strict=True)
    ]


def _attend(query, rows, counts, heads, kv_heads, scale, bias):
    """`rows` are each sequence's keys and values."""
    require_dtype(HALF, query, *rows[0])
    require_contiguous(query)
    require(query.shape[1] == heads <= 256 and rows[0][0].shape[1] == kv_heads, "the head counts")
    require(heads % kv_heads == 0 and heads <= 64 * kv_heads, "at most 64 heads per KV head")
    require(min(counts) > 0 and sum(counts) == len(query), "lengths that add up to the tokens")
    outputs = []
    for first, count, pair in zip(accumulate(counts, initial=0), counts, rows, strict=False):
        require(count <= len(pair[0]), "a context that includes the new tokens")
        key, value = (part.float().repeat_interleave(heads // kv_heads, 1) for part in pair)
        scores = torch.einsum("qhd,khd->hqk", query[first : first + count].float(), key) * scale
        weights = (scores + bias(first, count, len(key))).softmax(-1)
        outputs.append(torch.einsum("hqk,khd->qhd", weights, value))
    return torch.cat(outputs).to(query.dtype).contiguous()


def _put(out, result):
    require(out.is_contiguous() and out.shape == result.shape, "a contiguous output")
    out.copy_(result)


def _check_delta(query, key, value, state, beta, g, lengths):
    require_contiguous(query, key, value, state, beta, g)
    require_dtype((torch.bfloat16,), query, key, value, beta)
    require_dtype((torch.float32,), g)
    require_dtype((torch.int32,), lengths)
    require(query.shape == key.shape and beta.shape == g.shape == value.shape[:2], "the shapes")
    require(state.shape[1:] == (*value.shape[1:], key.shape[2]), "states of [Nv, Dv, Dk]")
    require(value.shape[1] % key.shape[1] == 0, "value heads in groups")
    require(lengths.min() > 0 and lengths.sum() == len(value), "a length for each sequence")
    require(g.max() <= 0, "a decay")
    require(torch.cat([query, key]).float().norm(dim=2).max() < 1.01, "normalised queries and keys")
    return list(pairwise(accumulate(lengths.tolist(), initial=0)))


def _delta(memory, query, key, value, beta, g, scale):
    """One token. `memory` is [Nv, Dv, Dk]."""
    query, key = (
        x.float().repeat_interleave(len(value) // len(x), 0)[..., None] for x in (query, key)
    )
    memory = memory * g.exp()[:, None, None]
    memory = memory + beta[:, None, None] * (value[..., None] - memory @ key) * key.mT
    return memory, (memory @ query)[..., 0] * scale
