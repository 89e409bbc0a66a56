"""Each assertion is a rule from Intel's sources, or a use that they do not show to work."""

from enum import Enum

import torch


class FusedSDPA(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx,
        q,
        k,
        v,
        attn_mask=None,
        dropout_p=0.0,
        is_causal=False,
        scale=None,
        softmax_mode="None",
        recompute_mode=None,
        valid_seq_len=None,
        seq_padding_type="left",
    ):
        (batch, heads, q_len, size), (_, kv_heads, kv_len, _) = q.shape, k.shape
        assert q_len > 0
        assert k.shape == v.shape == (batch, kv_heads, kv_len, size)
        assert q.dtype == k.dtype == v.dtype
        assert softmax_mode in ("None", "fast") or (softmax_mode, q.dtype) == (
            "fp32",
            torch.bfloat16,
        )
        assert (dropout_p, recompute_mode, valid_seq_len) == (0.0, True, None)
        assert seq_padding_type in ("left", "right")
        if is_causal:
            assert attn_mask is None
            assert q_len == kv_len
            attn_mask = torch.full((q_len, kv_len), -torch.inf).triu(1)
        elif attn_mask is not None:
            assert attn_mask.dtype == q.dtype
            assert attn_mask.shape in ((batch, 1, q_len, kv_len), (batch, heads, q_len, kv_len))
        k, v = (x.float().repeat_interleave(heads // kv_heads, 1) for x in (k, v))
        scores = q.float() @ k.mT * (size**-0.5 if scale is None else scale)
        return ((scores if attn_mask is None else scores + attn_mask).softmax(3) @ v).to(q.dtype)


class RotaryPosEmbeddingMode(Enum):
    BLOCKWISE = 0
    PAIRWISE = 1


def apply_rotary_pos_emb(x, cos, sin, position_ids, offset, mode):
    assert position_ids is None
    assert offset == 0
    assert cos.shape == sin.shape == (len(x), 1, x.shape[2])
    pair_axis = -2 if mode.value == 0 else -1
    first, second = (
        x.float().unflatten(2, (2, -1) if mode.value == 0 else (-1, 2)).unbind(pair_axis)
    )
    turned = torch.stack([-second, first], pair_axis).flatten(2)
    return (x.float() * cos + turned * sin).to(x.dtype)
