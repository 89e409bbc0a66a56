"""Captures one forward pass as `NPUGraph`s, with the ops that must stay outside between them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from backend_plugin.core.plan import DeviceMetadata
from backend_plugin.devices.npu import vendor
from backend_plugin.system.capture_lock import CAPTURE_LOCK


@dataclass(frozen=True)
class _LeftOut:
    run: Callable[..., object]  # takes the plan, and then `rows` without their padding
    plan_index: int
    rows: Sequence[Tensor]


class Capture:
    """Nothing is computed while it is made, so one that fails has changed no cache."""

    def __init__(self, plans: Sequence[DeviceMetadata], pool: object) -> None:
        self._torch_npu, self._pool = vendor.load(), pool
        self._plan_indices = {id(plan): index for index, plan in enumerate(plans)}
        self.graphs: list[Any] = []
        self._between: list[_LeftOut] = []
        self._is_open = False

    @contextmanager
    def recording(self) -> Iterator[None]:
        runtime = self._torch_npu.npu
        runtime.synchronize()
        with CAPTURE_LOCK, runtime.stream(_capture_stream(runtime.current_device())):
            self._open()
            try:
                yield
            finally:
                if self._is_open:
                    self._close()

    def leave_out(
        self, run: Callable[..., object], plan: DeviceMetadata, out: Tensor, *inputs: Tensor
    ) -> None:
        """Ends a graph, and starts the next. The tensors have a row for each padded token."""
        # The op fills only the real rows. This also ensures that no graph is empty.
        out.zero_()
        self._close()
        # Without an owner, their memory can serve later layers, as it would outside a graph.
        rows = [self._torch_npu._C._weak_ref_tensor(tensor) for tensor in (out, *inputs)]
        self._between.append(_LeftOut(run, self._plan_indices[id(plan)], rows))
        self._open()

    def replay(self, plans: Sequence[DeviceMetadata], tokens: int) -> None:
        self.graphs[0].replay()
        for op, graph in zip(self._between, self.graphs[1:], strict=True):
            op.run(plans[op.plan_index], *(tensor[:tokens] for tensor in op.rows))
            graph.replay()

    def _open(self) -> None:
        self.graphs.append(self._torch_npu.npu.NPUGraph())
        # HCCL's watchdog thread goes on querying events meanwhile, and takes no lock of ours.
        self.graphs[-1].capture_begin(self._pool, capture_error_mode="thread_local")
        self._is_open = True

    def _close(self) -> None:
        self._is_open = False
        self.graphs[-1].capture_end()


@cache
def _capture_stream(chip: int) -> Any:
    """The default stream cannot be captured."""
    return vendor.load().npu.Stream(torch.device("npu", chip))
