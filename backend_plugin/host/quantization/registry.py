"""Accepts or refuses the quantization method that vLLM has chosen for a model."""

from backend_plugin.core.device import Device
from backend_plugin.core.errors import UnsupportedError
from backend_plugin.host.quantization.fields import (
    AUTO_ROUND_NAME,
    AWQ_NAMES,
    GPT_OSS_NAME,
    GPTQ_NAMES,
    MODELSLIM_NAME,
)
from backend_plugin.host.quantization.on_load import ROUNDINGS

FLOAT_FORMATS = ("fp8", "modelopt", "modelopt_fp4", GPT_OSS_NAME)
ROUND_OR_LEAVE_OUT = (
    "Use --quantization int8 or int4 on an unquantized checkpoint. "
    "`backend-plugin docs quantization` lists the quantized checkpoints that run, which need no "
    "flag."
)


def admit_quantization(method: str, device: Device) -> None:
    """Call this before vLLM builds the method's config.

    The imports are late because they load vLLM's own configs, which takes seconds.
    """
    if not device.capabilities.integer_weights:
        raise UnsupportedError(
            f"{method} quantization on the {device.name} device",
            "Use an unquantized checkpoint, without --quantization.",
        )
    if method in (*GPTQ_NAMES, *AWQ_NAMES, AUTO_ROUND_NAME):
        from backend_plugin.host.quantization.checkpoints import register_checkpoint_formats

        register_checkpoint_formats()
    elif method == "compressed-tensors":
        from backend_plugin.host.quantization.compressed import register_compressed_tensors

        register_compressed_tensors()
    elif method == MODELSLIM_NAME:
        from backend_plugin.host.quantization.modelslim import register_modelslim

        register_modelslim()
    elif method in FLOAT_FORMATS:
        from backend_plugin.host.quantization.float_checkpoints import register_float_formats

        register_float_formats()
    elif method not in ROUNDINGS:
        raise UnsupportedError(f"{method} quantization", ROUND_OR_LEAVE_OUT)
