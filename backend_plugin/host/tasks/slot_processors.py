"""Drives a logits processor whose interface keeps each request's state in a numbered slot."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.sampling_params import SamplingParams
from vllm.v1.worker.gpu.sample.logits_processor.interface import (
    LogitsContext,
    LogitsProcessor,
    LogitsProcRequestState,
)


class _Buffer:
    """Has the attributes that processors read of vLLM's buffers, whose writes need Triton."""

    def __init__(self, shape: tuple[int, ...], device: torch.device) -> None:
        self.np = np.zeros(shape, np.int32)  # its pages take no memory until they are written
        self.cpu = torch.from_numpy(self.np)
        self.gpu = self.cpu.to(device)

    def write(self, place: int | tuple[int, slice], values: int | list[int]) -> None:
        self.np[place] = values
        if self.gpu is not self.cpu:
            self.gpu[place] = self.cpu[place].to(self.gpu.device)


class SlotProcessor:
    """One instance of the processor serves every request."""

    runs_last = False

    def __init__(
        self, processor: type[LogitsProcessor], config: VllmConfig, device: torch.device
    ) -> None:
        slots, model_config = config.scheduler_config.max_num_seqs, config.model_config
        self._device = device
        self._tokens = _Buffer((slots, model_config.max_model_len), device)
        self._prompt_len, self._prefill_len, self._total_len = (
            _Buffer((slots,), device) for _ in range(3)
        )
        state = LogitsProcRequestState(
            device=device,
            max_num_reqs=slots,
            vocab_size=model_config.get_vocab_size(),
            all_token_ids=self._tokens,
            prompt_len=self._prompt_len,
            prefill_len=self._prefill_len,
            total_len=self._total_len,
        )
        self._processor = processor(config, state)
        self._free = list(reversed(range(slots)))
        self._slots: dict[_Bound, int] = {}  # the request that ran longest ago comes first

    def bind(
        self,
        params: SamplingParams,
        prompt: list[int] | None,
        prompt_len: int,
        token_ids: list[int],
    ) -> "_Bound | None":
        request = _Bound(self, params, prompt_len)
        return request if self._add(request, token_ids) else None

    def apply(
        self, request: "_Bound", logits: Tensor, token_ids: list[int], drafts: Sequence[int]
    ) -> Tensor:
        if request not in self._slots and not self._add(request, token_ids):
            return logits
        slot = self._slots[request] = self._slots.pop(request)
        self._write_tokens(slot, int(self._total_len.np[slot]), token_ids)
        rows, length = len(logits), len(token_ids)
        context = LogitsContext(
            expanded_idx_mapping=self._integers([slot] * rows),
            idx_mapping=self._integers([slot]),
            idx_mapping_np=np.array([slot], np.int32),
            expanded_local_pos=self._integers(range(rows)),
            input_ids=self._integers([token_ids[-1], *drafts]),
            pos=torch.arange(length - 1, length - 1 + rows, device=self._device),
            seq_lens_upper_bound_np=np.array([length - 1 + rows], np.int32),
        )
        return self._processor.apply(logits, context)

    def release(self, request: "_Bound") -> None:
        if request in self._slots:
            self._free.append(self._slots.pop(request))

    def _add(self, request: "_Bound", token_ids: list[int]) -> bool:
        """Returns whether the processor acts on the request. Only then does it keep the slot."""
        if not self._free:
            # Some holder has stopped running without a word from the scheduler. If it comes back,
            # it is added again, as it would be after a preemption.
            self.release(next(iter(self._slots)))
        slot = self._free[-1]
        self._prompt_len.write(slot, request.prompt_len)
        self._prefill_len.write(slot, len(token_ids))
        self._write_tokens(slot, 0, token_ids)
        acts = self._processor.add_request(slot, request.params)
        self._processor.apply_staged_writes()
        if acts:
            self._slots[request] = self._free.pop()
        return bool(acts)

    def _write_tokens(self, slot: int, written: int, token_ids: list[int]) -> None:
        self._tokens.write((slot, slice(written, len(token_ids))), token_ids[written:])
        self._total_len.write(slot, len(token_ids))

    def _integers(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self._device)


class _Bound:
    """A `BoundProcessor`."""

    def __init__(self, owner: SlotProcessor, params: SamplingParams, prompt_len: int) -> None:
        self._owner, self.params, self.prompt_len = owner, params, prompt_len

    def apply(self, logits: Tensor, token_ids: list[int], drafts: Sequence[int]) -> Tensor:
        return self._owner.apply(self, logits, token_ids, drafts)

    def release(self) -> None:
        self._owner.release(self)
