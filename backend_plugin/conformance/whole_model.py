"""The case that runs a whole model through vLLM, on the path that the device serves with."""

from backend_plugin.conformance.case import Case, Measurement
from backend_plugin.conformance.rig import Rig
from backend_plugin.core.device import Capabilities
from backend_plugin.host.startup.seeded_run import worst_choice

_LIMIT = 0.2  # rounding to bfloat16 can swap two tokens that lie this close


def whole_model_case(capabilities: Capabilities) -> Case:
    paths = {
        "padded": capabilities.static_shapes,
        "in graphs": capabilities.captures_graphs,
        "async": capabilities.asynchronous,
    }
    name = ", ".join(["a tiny Qwen3-MoE", *(path for path in paths if paths[path])])
    return Case("whole model", name, _measure, only_ops=False)


def _measure(rig: Rig) -> Measurement:
    gap = worst_choice(rig.device, rig.dtype)
    return Measurement(gap, _LIMIT, f"a token lies {gap:.2f} deviations below transformers' choice")
