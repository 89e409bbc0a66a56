"""Whether vLLM can serve on this machine without us."""

from pathlib import Path

from backend_plugin.core.errors import PluginError
from backend_plugin.core.log import warn_once

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"


def vllm_has_own_accelerator() -> bool:
    """Whether vLLM finds an accelerator that it supports itself.

    Raises PluginError if a GPU is present but broken, since its owner would not expect the CPU.
    """
    # vLLM calls this while it imports itself, so the import waits until now.
    from vllm.platforms import builtin_platform_plugins

    for name, detect in builtin_platform_plugins.items():
        try:
            if name != "cpu" and detect() is not None:
                return True
        except Exception as error:  # vLLM also treats a failed detector as finding nothing
            warn_once(f"vLLM could not look for a {name} device ({error}), so none is used.")
    if fault := _gpu_fault():
        raise PluginError(
            f"This machine has an NVIDIA GPU that cannot be used. NVML says: {fault}. Repair the "
            "driver or, to serve on the CPU, set BACKEND_PLUGIN_DEVICE=cpu."
        )
    return False


def _gpu_fault() -> str | None:
    """vLLM's own detector takes every error of NVML to mean that there is no GPU."""
    from vllm.platforms import vllm_version_matches_substr
    from vllm.utils.import_utils import import_pynvml

    nvml = import_pynvml()
    try:
        nvml.nvmlInit()
        try:
            nvml.nvmlDeviceGetCount()
        finally:
            nvml.nvmlShutdown()
    except nvml.NVMLError as error:
        # An image may carry the library to a machine without a GPU, where no driver is loaded.
        no_gpu = error.value == nvml.NVML_ERROR_LIBRARY_NOT_FOUND or (
            error.value == nvml.NVML_ERROR_DRIVER_NOT_LOADED and not _has_nvidia_card()
        )
        if not no_gpu and not vllm_version_matches_substr("cpu"):
            return str(error)
    return None


def _has_nvidia_card() -> bool:
    return any(
        vendor.read_text().startswith(_NVIDIA)
        and vendor.with_name("class").read_text().startswith(_DISPLAY_CLASS)
        for vendor in _PCI_DEVICES.glob("*/vendor")
    )
