"""Attention whose values are narrower than its keys, as in MiMo-V2.

Such a model does not ask the platform for a backend. It picks one of vLLM's "DiffKV" backends by
name, so `register_layers` puts this one under that name. vLLM imports it on first use.
"""

from typing import Any

from vllm import platforms

from backend_plugin.core.imports import import_class
from backend_plugin.host.attention import refuse_head_size
from backend_plugin.host.current import current_device

_DeviceBackend: Any = import_class(platforms.current_platform.attention_backend_class)


class UnequalHeadsBackend(_DeviceBackend):
    """The device's own backend, with the two methods that those models call."""

    @classmethod
    def is_supported_on_current_device(
        cls, head_size: int, head_size_v: int, has_sinks: bool
    ) -> bool:
        # If this returned False, the model would go on to a Triton backend.
        refuse_head_size(head_size, current_device())
        return True

    @classmethod
    def set_head_size_v(cls, head_size_v: int) -> None:
        """Nothing is kept, because our ops read the values' size from their tensors."""
