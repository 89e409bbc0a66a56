"""The gated delta rule."""

from itertools import accumulate, pairwise

import torch

from tests.npu.pretend_cann.kernels.limits import require, require_contiguous, require_dtype


class RecurrentKernels:
    def npu_recurrent_gated_delta_rule(
        self, query, key, value, state, *, beta, scale, actual_seq_lengths, ssm_state_indices, g
    ):
        spans = _check_delta(query, key, value, state, beta, g, actual_seq_lengths)
        require_dtype((torch.bfloat16, *[torch.float32] * self.float32_state), state)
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
