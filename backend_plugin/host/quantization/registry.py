"""Takes or refuses the quantization method that vLLM has settled on for a model."""

from backend_plugin.core.device import Device
from backend_plugin.core.errors import UnsupportedError
from backend_plugin.host.quantization.on_load import ROUNDINGS

# vLLM gives a checkpoint the first name, whatever the user called it. It keeps the user's name for
# one whose settings are only in a file of their own, such as quantize_config.json.
GPTQ_NAMES = ("auto_gptq", "gptq", "gptq_marlin")
AWQ_NAMES = ("auto_awq", "awq", "awq_marlin")
_CHECKPOINT_FORMATS = (*GPTQ_NAMES, *AWQ_NAMES, "compressed-tensors")


def admit_quantization(method: str, device: Device) -> None:
    """Call this before vLLM builds the method's config."""
    if not device.capabilities.integer_weights:
        raise UnsupportedError(
            f"{method} quantization on the {device.name} device",
            "Use an unquantized checkpoint, without --quantization.",
        )
    if method in _CHECKPOINT_FORMATS:
        # On use only: importing vLLM's own configs takes seconds.
        from backend_plugin.host.quantization.checkpoints import register_checkpoint_formats

        register_checkpoint_formats()
    elif method not in ROUNDINGS:
        raise UnsupportedError(
            f"{method} quantization",
            "Use --quantization int8 or int4 on an unquantized checkpoint, or leave the flag out "
            "for a GPTQ, AWQ or compressed-tensors checkpoint of integers.",
        )
