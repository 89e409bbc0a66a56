"""Drives a logits processor whose interface follows a persistent batch, as before vLLM 0.34.

Such a processor handles all its rows in one call, so an error would not show whose it is. Each
running request therefore gets an instance of its own, with a batch of one. Instances are reused.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.sampling_params import SamplingParams

from backend_plugin.compat.probes import has_symbol

if has_symbol("vllm.v1.sample.logits_processor:BatchUpdate"):
    from vllm.v1.sample.logits_processor import AdapterLogitsProcessor, BatchUpdate


class BatchProcessor:
    def __init__(self, processor: Any, config: VllmConfig, device: torch.device) -> None:
        self._create = partial(processor, config, device, False)
        first = self._create()
        self._idle = [first]
        # vLLM runs these after the temperature, and only if it draws a random token.
        self.runs_last = bool(first.is_argmax_invariant())
        # An adapter already keeps its requests apart, so one instance can serve them all.
        self._is_adapter = (
            processor.apply is AdapterLogitsProcessor.apply
            and processor.update_state is AdapterLogitsProcessor.update_state
        )

    def bind(
        self,
        params: SamplingParams,
        prompt: list[int] | None,
        prompt_len: int,
        token_ids: list[int],
    ) -> "_Bound | None":
        if self.runs_last and params.temperature == 0:
            return None
        output = token_ids[prompt_len:]
        added = BatchUpdate(batch_size=1, removed=[], added=[(0, params, prompt, output)], moved=[])
        bound = partial(_Bound, output, prompt_len, params.temperature if self.runs_last else 1.0)
        if self._is_adapter:
            adapter = self._idle[0]
            adapter.update_state(added)
            if (call := adapter.req_info.pop(0, None)) is None:
                return None
            return bound(lambda logits: call(logits[0]).unsqueeze(0), lambda: None)
        instance = _Instance(self._idle.pop() if self._idle else self._create(), added, self._idle)
        return bound(instance.apply, instance.release)


class _Instance:
    """An instance of the processor, while it serves one request."""

    def __init__(self, processor: Any, added: object, idle: list[Any]) -> None:
        self._processor, self._update, self._idle = processor, added, idle
        self._is_sound = True

    def apply(self, logits: Tensor) -> Tensor:
        update, self._update, self._is_sound = self._update, None, False
        self._processor.update_state(update)
        changed = self._processor.apply(logits)
        self._is_sound = True
        return changed

    def release(self) -> None:
        # An instance that has raised may be in any state, so it is not used again.
        if self._is_sound:
            if self._update is None:
                removed = BatchUpdate(batch_size=0, removed=[0], added=[], moved=[])
                self._processor.update_state(removed)
            self._idle.append(self._processor)


class _Bound:
    """A `BoundProcessor`. It gets no drafts, because speculation is refused with this interface."""

    def __init__(
        self,
        output: list[int],
        prompt_len: int,
        temperature: float,
        apply: Callable[[Tensor], Tensor],
        release: Callable[[], None],
    ) -> None:
        self._output, self._prompt_len, self._temperature = output, prompt_len, temperature
        self._apply, self._release = apply, release

    def apply(self, logits: Tensor, token_ids: list[int], drafts: Sequence[int]) -> Tensor:
        # The processor holds this very list, and expects it to grow.
        self._output += token_ids[self._prompt_len + len(self._output) :]
        if self._temperature == 1:
            return self._apply(logits)
        # The sampler applies the temperature later, so it is taken out again.
        return self._apply(logits / self._temperature) * self._temperature

    def release(self) -> None:
        self._release()
