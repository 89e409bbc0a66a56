"""Routing, and the ops that sort tokens by expert and back."""

import math

import torch

from tests.npu.pretend_cann.kernels.limits import FLOATS, require, require_dtype


class ExpertKernels:
    def npu_moe_gating_top_k(
        self, x, k, *, bias=None, k_group=1, group_count=1, group_select_mode=0, norm_type=0
    ):
        require_dtype(FLOATS, x, *([] if bias is None else [bias]))
        size, remainder = divmod(x.shape[1], group_count)
        require(not remainder and size > 2, "equal groups of more than 2 experts")
        require(math.ceil(size / 32) * 32 * group_count <= 2048, "2048 experts, after alignment")
        require(1 <= k_group <= group_count and 1 <= k <= size * k_group, "enough experts")
        scores = x.float().sigmoid() if norm_type else x.float().softmax(1)
        groups = (scores if bias is None else scores + bias).unflatten(1, (group_count, size))
        merit = groups.topk(1 + group_select_mode).values.sum(2)
        is_kept = torch.zeros_like(merit, dtype=torch.bool).scatter(1, merit.topk(k_group)[1], True)
        chosen = torch.where(is_kept[..., None], groups, -math.inf).flatten(1).topk(k).indices
        y = scores.gather(1, chosen)
        return y / (y.sum(1, keepdim=True) + 1e-20) if norm_type else y, chosen, None

    def npu_moe_init_routing_v2(
        self,
        x,
        expert_idx,
        *,
        active_num,
        expert_num,
        expert_tokens_num_type,
        expert_tokens_num_flag,
        active_expert_range,
    ):
        require_dtype(FLOATS, x)
        require_dtype((torch.int32,), expert_idx)
        (start, end), ids = active_expert_range, expert_idx.flatten()
        require(0 <= start < end <= expert_num <= 10240, "a range within the experts")
        require(ids.min() >= 0 and ids.max() < expert_num, "ids of experts")
        require(active_num == len(ids), "room for every choice")
        require(expert_tokens_num_type == 1 and expert_tokens_num_flag, "counts as the histogram")
        order = [i for i in ids.argsort(stable=True).tolist() if start <= ids[i] < end]
        expanded, places = x.new_full((len(ids), x.shape[1]), math.nan), torch.full_like(ids, -1)
        expanded[: len(order)] = x[[i // expert_idx.shape[1] for i in order]]
        places[order] = torch.arange(len(order), dtype=torch.int32)
        return expanded, places, ids.bincount(minlength=expert_num)[start:end], None

    def npu_moe_token_unpermute(self, tokens, indices, probs):
        require_dtype(FLOATS, tokens, probs)
        require_dtype((torch.int32,), indices)
        require(len(tokens) == len(indices) == probs.numel(), "a row for each choice")
        require(indices.min() >= 0 and indices.max() < len(tokens), "indices of rows")
        return (tokens[indices].float().unflatten(0, probs.shape) * probs[..., None]).sum(1)
