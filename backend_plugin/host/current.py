"""The device of the platform that vLLM has chosen in this process."""

from backend_plugin.core.device import Device

# A platform's `ray_device_key` where each rank reserves one of Ray's CPUs, and no accelerator.
RAY_CPU = "CPU"


def current_device() -> Device:
    # vLLM imports the platform, and with it this module, while it is still importing itself.
    from vllm import platforms

    return platforms.current_platform.plugin_device()
