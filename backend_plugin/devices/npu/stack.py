"""The installed CANN and the chip, as components that gates can compare."""

import re

import torch

from backend_plugin.compat.versions import is_open
from backend_plugin.core.errors import PluginError, UnsupportedError
from backend_plugin.core.gates import Component, NamedGate
from backend_plugin.devices.npu import vendor

# Atlas A2, A3 and A5. A "910B" without a further digit is a first-generation 910, not an A2.
_GENERATIONS = {r"Ascend910B\d": "2", r"Ascend910_93": "3", r"Ascend950": "5"}


def cann_version() -> str:
    return getattr(torch.version, "cann", None) or ""


def chip_name() -> str:
    """Unlike `get_soc_version`, this claims no chip, so the server's other processes may ask."""
    return vendor.load().npu.get_device_name(0)


def _generation() -> str:
    name = chip_name()
    return next((number for start, number in _GENERATIONS.items() if re.match(start, name)), "0")


SOC = Component("Ascend SoC generation", lambda _: _generation())

FLOAT32_PREFILL_STATE = NamedGate(
    name="ascend_float32_prefill_state",
    reason=(
        "The chunked gated delta rule takes its state in bfloat16. On the Ascend 950 it also "
        "takes float32, so a prompt's state is not rounded between chunks."
    ),
    upstream=(
        "https://github.com/Ascend/op-plugin/blob/517f2e7/docs/zh/custom_APIs/torch_npu/"
        "torch_npu-npu_chunk_gated_delta_rule.md"
    ),
    gate=SOC.at_least("5"),
)


def require_usable_stack() -> None:
    if vendor.load().npu.device_count() == 0:
        raise PluginError(
            "torch_npu finds no NPU. Check the driver with `npu-smi info`, and that "
            f"{vendor.VISIBLE_DEVICES}, if set, lists existing chips in ascending order."
        )
    if not re.match(r"\d+\.\d+", cann_version()):
        raise PluginError(
            f"torch_npu cannot tell CANN's version ({cann_version()!r}), which decides how "
            "attention runs. Source CANN's set_env.sh, so that ASCEND_HOME_PATH names its folder."
        )
    if is_open(SOC.before("2")):
        raise UnsupportedError(
            f"the {chip_name()}", "The npu device needs an Atlas A2, an Atlas A3 or an Ascend 950."
        )
