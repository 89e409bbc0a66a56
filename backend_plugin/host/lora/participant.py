"""Gives each token of a pass the adapter of its request."""

import numpy as np
from torch import nn
from vllm.config import VllmConfig
from vllm.v1.core.sched.output import SchedulerOutput

from backend_plugin.core.device import Device
from backend_plugin.core.errors import PluginError
from backend_plugin.core.low_rank import NO_ADAPTER
from backend_plugin.host.lora.layers import SLOTS
from backend_plugin.host.lora.store import AdapterStore
from backend_plugin.host.lora.version import AdapterFailure, AdapterVersion
from backend_plugin.host.step.participant import Participant, PassInputs


class Adapters(Participant):
    def __init__(self, config: VllmConfig, model: nn.Module, device: Device) -> None:
        self.store, self._device = AdapterStore(config, model, device), device
        self._versions: dict[str, int] = {}  # by request, for those that have an adapter
        self._slots: dict[int, int] = {}  # by version, for the current step
        self._is_warming_up = True

    def begin_step(self, step: SchedulerOutput) -> None:
        self._is_warming_up = False
        for request_id in step.finished_req_ids:
            self._versions.pop(request_id, None)
        for new in step.scheduled_new_reqs:
            if (version := new.lora_request) is None:
                continue
            if not isinstance(version, AdapterVersion):
                raise PluginError("LoRA needs the patch versioned_adapters in the engine core.")
            self.store.hold(version)
            self._versions[new.req_id] = version.lora_int_id
        if step.finished_req_ids:
            self.store.release_all_but(set(self._versions.values()))
        needed = [self._versions[one] for one in step.num_scheduled_tokens if one in self._versions]
        self._slots = self.store.assign_slots(sorted(set(needed)))

    def before_pass(self, inputs: PassInputs) -> None:
        starts = inputs.plan.query_starts
        slots = np.full(len(inputs.plan.token_ids), NO_ADAPTER, np.int32)
        for index, work in enumerate(inputs.batch):
            if (version := self._versions.get(work.request.id)) is None:
                continue
            if isinstance(failure := self.store.held[version], AdapterFailure):
                inputs.failures[work.request.id] = failure
            else:
                slots[starts[index] : starts[index + 1]] = self._slots[version]
        # Without the input, the layers skip their adapters. A device that compiles its passes
        # always gets it, or it would need every graph twice.
        if self._slots or self._is_warming_up or self._device.capabilities.static_shapes:
            inputs.side_inputs[SLOTS] = self._device.ops.upload(slots)
