"""Accepts or refuses the quantization method that vLLM has chosen for a model."""

from backend_plugin.core.device import Device
from backend_plugin.core.errors import UnsupportedError
from backend_plugin.host.quantization.fields import AUTO_ROUND_NAME, AWQ_NAMES, GPTQ_NAMES
from backend_plugin.host.quantization.on_load import ROUNDINGS

_CHECKPOINT_FORMATS = (*GPTQ_NAMES, *AWQ_NAMES, AUTO_ROUND_NAME, "compressed-tensors")


def admit_quantization(method: str, device: Device) -> None:
    """Call this before vLLM builds the method's config."""
    if not device.capabilities.integer_weights:
        raise UnsupportedError(
            f"{method} quantization on the {device.name} device",
            "Use an unquantized checkpoint, without --quantization.",
        )
    if method in _CHECKPOINT_FORMATS:
        # This import is late because it loads vLLM's own configs, which takes seconds.
        from backend_plugin.host.quantization.checkpoints import register_checkpoint_formats

        register_checkpoint_formats()
    elif method not in ROUNDINGS:
        raise UnsupportedError(
            f"{method} quantization",
            "Use --quantization int8 or int4 on an unquantized checkpoint, or leave the flag out "
            "for a GPTQ, AWQ, AutoRound or compressed-tensors checkpoint of integers.",
        )
