"""Creates the custom logits processors, and gives each request its handle on them."""

from functools import partial

import torch
from vllm.config import VllmConfig
from vllm.v1.core.sched.output import NewRequestData

from backend_plugin.core.log import logger
from backend_plugin.host.current import current_device
from backend_plugin.host.step.processor_classes import processor_classes, uses_slots
from backend_plugin.host.step.sampling_params import PREFILL_ONLY
from backend_plugin.host.tasks.batch_processors import BatchProcessor
from backend_plugin.host.tasks.slot_processors import SlotProcessor
from backend_plugin.runner.sampling.processors import RequestProcessors


class LogitsProcessors:
    def __init__(self, config: VllmConfig) -> None:
        self._processors: list[tuple[str, SlotProcessor | BatchProcessor]] = []
        for processor in processor_classes(config):
            driver = SlotProcessor if uses_slots(processor) else BatchProcessor
            name = f"{processor.__module__}:{processor.__qualname__}"
            self._processors.append((name, driver(processor, config, _sampling_device())))
            logger.info("Loaded the logits processor %s.", name)
        self._processors.sort(key=lambda named: named[1].runs_last)

    def for_request(self, new: NewRequestData, prompt_len: int) -> RequestProcessors | None:
        params = new.sampling_params
        if not self._processors or PREFILL_ONLY in (params.extra_args or {}):
            return None
        prompt = None if new.prompt_token_ids is None else list(new.prompt_token_ids)
        return RequestProcessors(
            [
                (name, partial(processor.bind, params, prompt, prompt_len))
                for name, processor in self._processors
            ]
        )


def _sampling_device() -> torch.device:
    device = current_device()
    return torch.device("cpu") if device.capabilities.static_shapes else device.torch_device
