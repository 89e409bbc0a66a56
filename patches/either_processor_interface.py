"""Has the front end check requests against the logits processors that our runner loads."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from backend_plugin.core.gates import symbol_exists
from backend_plugin.core.patch import Patch, Replacement

if TYPE_CHECKING:
    from vllm.sampling_params import SamplingParams
    from vllm.v1.engine.input_processor import InputProcessor

_TARGET = "vllm.v1.engine.input_processor:InputProcessor._build_logits_processors_params_validator"


def _use_our_classes(build: Callable[..., object]) -> Callable[..., object]:
    def build_validator(self: "InputProcessor") -> Callable[["SamplingParams"], None]:
        from backend_plugin.host.step.processor_classes import (
            processor_classes,
            validate_extra_args,
        )

        return partial(validate_extra_args, processor_classes(self.vllm_config))

    return build_validator


PATCH = Patch(
    name="either_processor_interface",
    reason=(
        "Before 0.34, vLLM takes only the processors that suit the one of its own model runners "
        "that it would have used, and ours runs both kinds. Every release also accepts extra_args "
        "when no processor is there to read them."
    ),
    remove_when=(
        "vLLM 0.33 is no longer supported, and Platform.validate_request is given the config."
    ),
    upstream="https://github.com/vllm-project/vllm/blob/v0.33.0/vllm/v1/engine/input_processor.py",
    gate=symbol_exists(_TARGET),
    replacements=(Replacement(_TARGET, ("self",), _use_our_classes),),
)
