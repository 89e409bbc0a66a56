"""Tries each of the vendor's ops at start-up, on a tiny problem with a known answer.

Some builds of CANN lack an op, and the vendor's sources disagree on some. An op that fails its
trial is not used, and whatever needs it warns once and runs in plain torch.
"""

from collections.abc import Callable
from functools import partial

import torch

from backend_plugin.compat.patching import gate_is_open
from backend_plugin.core.log import logger
from backend_plugin.devices.npu import attention_trials, layer_trials, vendor
from backend_plugin.devices.npu.graphs import Capture
from backend_plugin.devices.npu.ops import NpuOps


@torch.inference_mode()
def run_trials(ops: NpuOps) -> None:
    """Fills `ops.trials`. This claims the chip."""
    on_device = attention_trials.trials(gate_is_open("compressed_splitfuse_mask"))
    trials: dict[str, Callable[[], bool]] = {
        **{name: partial(trial, ops.device) for name, trial in on_device.items()},
        **{
            name: partial(layer_trials.agrees, one, ops)
            for name, one in layer_trials.TRIALS.items()
        },
        "graphs": partial(_replays, ops.device),
    }
    for name, trial in trials.items():
        ops.trials[name] = True  # so that a trial through our own op reaches the vendor's
        try:
            ops.trials[name] = trial()
        except (RuntimeError, OSError, AttributeError) as error:
            ops.trials[name] = False
            logger.info("The trial %s has failed: %s", name, str(error).strip().partition("\n")[0])


def _replays(device: torch.device) -> bool:
    """Two graphs with an op between them must follow a change to their input."""
    x, plan = torch.zeros(4, device=device), object()
    capture = Capture([plan], vendor.load().npu.graph_pool_handle())
    with capture.recording():
        middle = torch.empty_like(x)
        capture.leave_out(lambda _, out, rows: out.copy_(rows + 1), plan, middle, x * 2)
        result = middle * 3
    x.fill_(1)
    capture.replay([plan], tokens=3)
    return result.tolist() == [9, 9, 9, 0]
