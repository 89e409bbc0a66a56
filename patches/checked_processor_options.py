"""Checks a request's own `mm_processor_kwargs`, before and after the processor runs."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from backend_plugin.core.gates import symbol_exists
from backend_plugin.core.patch import Patch, Replacement

if TYPE_CHECKING:
    from vllm.inputs import MultiModalDataDict, MultiModalInput, MultiModalUUIDDict
    from vllm.renderers.base import BaseRenderer

_TARGET = "vllm.renderers.base:BaseRenderer._process_multimodal"


def _check_options(process: Callable[..., "MultiModalInput"]) -> Callable[..., "MultiModalInput"]:
    def process_with_checks(
        self: "BaseRenderer",
        prompt: list[int],
        mm_data: "MultiModalDataDict",
        mm_uuids: "MultiModalUUIDDict | None",
        mm_processor_kwargs: Mapping[str, object] | None,
        *rest: object,
        **named: object,
    ) -> "MultiModalInput":
        arguments = self, prompt, mm_data, mm_uuids, mm_processor_kwargs, *rest
        if not mm_processor_kwargs:
            return process(*arguments, **named)

        from vllm.exceptions import VLLMValidationError

        from backend_plugin.host.media import request_checks

        processor = self.get_mm_processor()
        request_checks.check_options(processor, mm_data, mm_processor_kwargs)
        try:
            processed = process(*arguments, **named)
        except (ValueError, VLLMValidationError):
            raise
        except Exception as error:  # vLLM would answer with HTTP 500, as if it were at fault
            request_checks.refuse_options(f"The processor raised {error!r}.")
        request_checks.check_item_sizes(processor, self.mm_processor_cache, processed)
        return processed

    return process_with_checks


PATCH = Patch(
    name="checked_processor_options",
    reason=(
        "vLLM hands a request's options to the processor as they are. They can make it take any "
        "amount of memory, or cut an image in a way that the encoder was not built for. The "
        "platform's validate_request comes too late, and is not shown them."
    ),
    remove_when="a platform can check a request's options before the processor runs.",
    upstream="https://github.com/vllm-project/vllm/blob/v0.35.0/vllm/renderers/base.py",
    gate=symbol_exists(_TARGET),
    replacements=(
        Replacement(
            _TARGET,
            (
                "self",
                "prompt",
                "mm_data",
                "mm_uuids",
                "mm_processor_kwargs",
                "media_io_kwargs",
                "skip_mm_cache",
            ),
            _check_options,
        ),
    ),
)
