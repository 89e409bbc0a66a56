"""Lets the host start a step before it knows the tokens of the last, for async scheduling.

Sampled tokens stay on the device, and enter the next forward pass from there. The host learns them
only when it is about to sample again, by which time that pass is queued. Penalties, stop rules and
logits processors thus see every earlier token, and the device never runs out of work.
"""

import threading
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from backend_plugin.core.device import Device
from backend_plugin.core.plan import StepPlan
from backend_plugin.runner.head import SampledPart
from backend_plugin.runner.padding import pad
from backend_plugin.runner.request import Work
from backend_plugin.runner.step import SampledStep, StepResult, accept_tokens


class PendingResult:
    """A step's result, while its tokens are on their way to the host. Any thread may wait."""

    def __init__(self, step: SampledStep, tokens: Tensor, wait: Callable[[], None]) -> None:
        self.step, self._tokens, self._wait = step, tokens, wait
        self._lock = threading.Lock()
        self._result: StepResult | None = None

    def tokens(self) -> list[int]:
        self.result()
        return self._tokens.tolist()

    def result(self) -> StepResult:
        with self._lock:
            if self._result is None:
                self._wait()
                self._result = accept_tokens(self.step, self._tokens.tolist())
            return self._result


class TokensInFlight:
    def __init__(self, device: Device, most_rows: int, share: Callable[[Tensor], object]) -> None:
        """`share` overwrites a tensor with that of the first tensor-parallel rank."""
        self._device, self._share = device, share
        # Each row's token from the latest step. Padding is written to the last place.
        self._latest = torch.zeros(most_rows + 1, dtype=torch.int64, device=device.torch_device)
        self._pending: PendingResult | None = None

    def fill(self, token_ids: Tensor, batch: Sequence[Work], plan: StepPlan) -> Tensor:
        """Returns a pass's input, with the tokens that the host does not know yet."""
        rows = np.full(len(token_ids), -1)
        for work, end in zip(batch, plan.query_starts[1:].tolist(), strict=True):
            if work.samples and work.request.awaited_row is not None:
                rows[end - 1] = work.request.awaited_row
        upload = self._device.ops.upload
        sampled = self._latest.index_select(0, upload(rows.clip(0)))
        return torch.where(upload(rows >= 0), sampled, token_ids)

    def settle(self) -> None:
        """Waits for the latest step's tokens, and gives them to their requests."""
        if pending := self._pending:
            self._pending = None
            for row, token in zip(pending.step.rows, pending.tokens(), strict=False):
                row.request.receive(token)

    def launch(self, step: SampledStep) -> PendingResult:
        """`settle` must come before the step is sampled."""
        parts = [self._keep(part) for part in step.parts]
        self._share(self._latest)
        tokens = self._device.ops.download(self._latest)
        self._pending = PendingResult(replace(step, parts=parts), tokens, self._device.fence())
        for index, row in enumerate(step.rows):
            row.request.await_token(index)
        return self._pending

    def _keep(self, part: SampledPart) -> SampledPart:
        """Stores the part's tokens, and starts to bring its best logits to the host."""
        ops, rows, tokens = (
            self._device.ops,
            np.arange(part.rows.start, part.rows.stop),
            part.tokens,
        )
        if part.on_host:  # it is padded, so that the device sees one shape
            tokens = ops.upload(pad(tokens.numpy(), len(self._latest)))
        places = pad(rows, len(tokens), len(self._latest) - 1)
        self._latest.index_copy_(0, ops.upload(places), tokens)
        return part if part.on_host else replace(part, best_logits=ops.download(part.best_logits))
