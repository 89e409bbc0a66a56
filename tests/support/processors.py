"""Custom logits processors, written as a user would write them for vLLM."""

import math

import torch
from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor

from backend_plugin.compat.probes import has_symbol

HAS_BATCH_INTERFACE = has_symbol("vllm.v1.sample.logits_processor")


def argument(params, name):
    return (params.extra_args or {}).get(name)


def ban_repeats(logits, tokens, size):
    """Bans each token that would complete a run of `size` tokens for the second time."""
    ending = tokens[len(tokens) - size + 1 :]
    for start in range(len(tokens) - size + 1):
        if tokens[start : start + size - 1] == ending:
            logits[tokens[start + size - 1]] = -math.inf
    return logits


class NoRepeats(LogitsProcessor):
    """Reads everything that the slot interface offers, and checks that it is consistent."""

    def __init__(self, vllm_config, req_states):
        self.states, self.staged, self.sizes = req_states, {}, {}

    @classmethod
    def validate_params(cls, sampling_params):
        if not isinstance(argument(sampling_params, "no_repeats"), int | None):
            raise ValueError("no_repeats must be an integer")

    def add_request(self, req_idx, sampling_params):
        assert 0 <= req_idx < self.states.max_num_reqs
        self.staged[req_idx] = argument(sampling_params, "no_repeats")
        return self.staged[req_idx] is not None

    def apply_staged_writes(self):
        self.sizes |= self.staged
        self.staged = {}

    def apply(self, logits, ctx):
        states = self.states
        for row, slot in enumerate(ctx.expanded_idx_mapping.tolist()):
            total, drafts = int(states.total_len.gpu[slot]), int(ctx.expanded_local_pos[row])
            tokens = states.all_token_ids.gpu[slot, : total - 1].tolist()
            tokens += ctx.input_ids[row - drafts : row + 1].tolist()
            assert len(tokens) == ctx.pos[row] + 1 <= ctx.seq_lens_upper_bound_np.max()
            assert 0 < states.prompt_len.np[slot] <= states.prefill_len.np[slot] <= total
            ban_repeats(logits[row], tokens, self.sizes[slot])
        return logits


class Faulty(LogitsProcessor):
    """Misbehaves as the request's `fault` says, from the request's second token on."""

    def __init__(self, vllm_config, req_states):
        self.states, self.faults = req_states, {}

    def add_request(self, req_idx, sampling_params):
        self.faults[req_idx] = argument(sampling_params, "fault")
        if self.faults[req_idx] == "admission":
            raise KeyError("no such entry")
        return self.faults[req_idx] is not None

    def apply(self, logits, ctx):
        (slot,) = ctx.idx_mapping_np
        if ctx.pos[0] < self.states.prompt_len.np[slot]:
            return logits
        match self.faults[slot]:
            case "raise":
                raise ZeroDivisionError("a bug in apply")
            case "drafts" if len(logits) > 2:
                raise IndexError("too many drafts")
            case "none":
                return None
            case "nan":
                return logits * math.nan
            case "ban all":
                return torch.full_like(logits, -math.inf)
            case "revive":
                return torch.zeros_like(logits)
        return logits


class Insistent(LogitsProcessor):
    """Relies on an argument that it has made every request give."""

    @classmethod
    def validate_params(cls, sampling_params):
        if argument(sampling_params, "key") is None:
            raise ValueError("key is required")

    def add_request(self, req_idx, sampling_params):
        return bool(sampling_params.extra_args["key"])

    def apply(self, logits, ctx):
        return logits


if HAS_BATCH_INTERFACE:
    from vllm.v1.sample import logits_processor as batch
    from vllm.v1.sample.logits_processor.builtin import process_dict_updates

    class BatchNoRepeats(batch.LogitsProcessor):
        def __init__(self, vllm_config, device, is_pin_memory):
            self.requests = {}

        def is_argmax_invariant(self):
            return False

        def update_state(self, batch_update):
            def state(params, prompt, output):
                size = argument(params, "batch_no_repeats")
                return None if size is None else (size, prompt, output)

            process_dict_updates(self.requests, batch_update, state)

        def apply(self, logits):
            for row, (size, prompt, output) in self.requests.items():
                ban_repeats(logits[row], prompt + output, size)
            return logits

    class AdaptedNoRepeats(batch.AdapterLogitsProcessor):
        def is_argmax_invariant(self):
            return False

        def new_req_logits_processor(self, params):
            if (size := argument(params, "adapted_no_repeats")) is None:
                return None
            return lambda prompt, output, logits: ban_repeats(logits, prompt + output, size)

    class AdaptedMinP(batch.AdapterLogitsProcessor):
        """Its result depends on whether the temperature has been applied."""

        def is_argmax_invariant(self):
            return True

        def new_req_logits_processor(self, params):
            if (least := argument(params, "least")) is None:
                return None
            return lambda output, logits: logits.masked_fill(
                logits < logits.max() + math.log(least), -math.inf
            )
