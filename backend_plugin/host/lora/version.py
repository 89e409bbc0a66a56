"""What the engine core and its workers tell each other about an adapter."""

from typing import NamedTuple

from vllm.lora.request import LoRARequest


class AdapterError(ValueError):
    """An adapter cannot be used. The message continues "The adapter cannot be used:"."""


class AdapterFailure(str):
    """Why a request has failed, where its adapter is the cause."""


class AdapterVersion(LoRARequest):
    """An adapter with the weights that it had when it was loaded.

    The engine core puts one in the place of each request's own `LoRARequest`. Its `lora_int_id` is
    never used for other weights, so the scheduler, the prefix cache and the slots can all go by it.
    """

    digest: str = ""  # of its files
    failure: str = ""  # if set, every request for this version ends with it


class Reading(NamedTuple):
    """What came of reading an adapter. Every rank gives the same answer."""

    digest: str = ""
    failure: str = ""


def failure_of(adapter: LoRARequest, cause: object) -> AdapterFailure:
    return AdapterFailure(f"The LoRA adapter {adapter.lora_name!r} cannot be used: {cause}")
