"""Attention, and the writes to its cache."""

import math
from itertools import accumulate, pairwise

import torch

from tests.npu.pretend_cann.kernels.limits import HALF, require, require_contiguous, require_dtype

UNLIMITED = 2**31 - 1


class AttentionKernels:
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
        query_rope=None,
        key_rope=None,
        sinks=None,  # only the second version of the op has these
    ):
        require(tuple(map(int, self.cann.split(".")[:2])) >= (8, 3), "CANN 8.3 for paged TND")
        require(input_layout == "TND" and query.dim() == key.dim() == 3, "the paged TND form")
        sizes = self.fused_head_sizes if query_rope is None else (512,)
        require(query.shape[2] in sizes, f"a head size in {sizes}")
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

        require_contiguous(query, key, value)
        if query_rope is not None:
            require_contiguous(query_rope, key_rope)
            require(query_rope.shape == (*query.shape[:2], 64), "a rotary query of 64")
            require(
                key_rope.shape == (*key.shape[:2], 64) and kv_heads == 1, "one rotary key of 64"
            )
            require(num_heads in [2**n for n in range(8)], "1 to 128 heads, in powers of two")
            require(max(counts) <= self.longest_latent_query, "fewer tokens in a sequence")
            query, key = torch.cat([query, query_rope], 2), torch.cat([key, key_rope], 2)
        else:
            require(num_heads <= 64 * kv_heads, "at most 64 heads per KV head")
        caches = (part.unflatten(2, (kv_heads, -1)) for part in (key, value))
        rows = _paged_rows(*caches, block_table, actual_seq_lengths_kv)
        return _attend(query, rows, counts, num_heads, kv_heads, scale, bias, sinks), None

    def npu_fused_infer_attention_score_v2(
        self,
        query,
        key,
        value,
        *,
        learnable_sink,
        actual_seq_qlen,
        actual_seq_kvlen,
        num_query_heads=1,
        softmax_scale=1.0,
        **others,
    ):
        require_dtype((torch.bfloat16,), learnable_sink)
        require(learnable_sink.shape == (num_query_heads,), "a sink for each head")
        require(query.shape[2] <= 128, "sinks on heads of at most 128")
        return self.npu_fused_infer_attention_score(
            query,
            key,
            value,
            actual_seq_lengths=actual_seq_qlen,
            actual_seq_lengths_kv=actual_seq_kvlen,
            num_heads=num_query_heads,
            scale=softmax_scale,
            sinks=learnable_sink,
            **others,
        )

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


def _attend(query, rows, counts, heads, kv_heads, scale, bias, sinks=None):
    """`rows` are each sequence's keys and values."""
    require_dtype(HALF, query, *rows[0])
    require_contiguous(query)
    require(query.shape[1] == heads <= 256 and rows[0][0].shape[1] == kv_heads, "the head counts")
    require(heads % kv_heads == 0, "heads in equal groups")
    require(min(counts) > 0 and sum(counts) == len(query), "lengths that add up to the tokens")
    outputs = []
    for first, count, pair in zip(accumulate(counts, initial=0), counts, rows, strict=False):
        require(count <= len(pair[0]), "a context that includes the new tokens")
        key, value = (part.float().repeat_interleave(heads // kv_heads, 1) for part in pair)
        scores = torch.einsum("qhd,khd->hqk", query[first : first + count].float(), key) * scale
        scores = scores + bias(first, count, len(key))
        total = scores.logsumexp(-1, keepdim=True)
        weights = (
            scores - (total if sinks is None else total.logaddexp(sinks[:, None, None]))
        ).exp()
        outputs.append(torch.einsum("hqk,khd->qhd", weights, value))
    return torch.cat(outputs).to(query.dtype).contiguous()


def _put(out, result):
    require(out.is_contiguous() and out.shape == result.shape, "a contiguous output")
    out.copy_(result)
