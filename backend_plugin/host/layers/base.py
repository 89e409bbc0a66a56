"""What our replacements for vLLM's layers share."""

from typing import Any

from vllm.model_executor.custom_op import CustomOp, PluggableLayer

from backend_plugin.host.current import current_device


class OnDevice:
    """A mixin that gives a layer the device's ops. List it before vLLM's class among the bases."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.ops = current_device().ops

    def prepare_weights(self) -> None:
        """Called once, after the checkpoint is read and before linear layers are packed."""


def substitute(
    original: type[CustomOp | PluggableLayer], replacement: type[CustomOp | PluggableLayer]
) -> None:
    """Have vLLM build `replacement` wherever a model asks for exactly `original`."""
    # Custom ops and pluggable layers share one table.
    CustomOp.register_oot(replacement, name=original.__name__)
    # Registering renames the op, which would hide it from `--compilation-config custom_ops`.
    replacement.name = original.name
