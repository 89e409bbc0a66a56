"""A worker's adapters: reads them, and holds on to those that requests have started with."""

from collections.abc import Collection, Iterable

from torch import nn
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group, get_tp_group
from vllm.lora.lora_model import LoRAModel
from vllm.model_executor.models.interfaces import supports_lora

from backend_plugin.core.device import Device
from backend_plugin.core.errors import UnsupportedError
from backend_plugin.core.log import logger
from backend_plugin.host.lora.files import read_files
from backend_plugin.host.lora.layers import LayerSlots
from backend_plugin.host.lora.manager import PluginLoRAManager
from backend_plugin.host.lora.placement import Placement
from backend_plugin.host.lora.version import (
    AdapterError,
    AdapterFailure,
    AdapterVersion,
    Reading,
    failure_of,
)
from backend_plugin.host.parallel.process_groups import gather

_CHANGED = "its files have changed since it was loaded. Load it again, with load_inplace."


class AdapterStore:
    """Every rank must get the same calls in the same order, because they read files together."""

    def __init__(self, config: VllmConfig, model: nn.Module, device: Device) -> None:
        # Such a model may reorder its weights' rows as it loads. Older releases of vLLM check this
        # only in their own model runners.
        if not supports_lora(model):
            raise UnsupportedError(
                f"LoRA (--enable-lora) on {config.model_config.architecture}",
                "Merge the adapter into the model.",
            )
        self._max_rank, self._dtype = config.lora_config.max_lora_rank, config.model_config.dtype
        self._placement = Placement(model, config)
        layers = {
            target.path: LayerSlots(target.layer, target.table_shape(config), device.ops)
            for target in self._placement.targets.values()
        }
        self._manager = PluginLoRAManager(model, layers, config, device)
        # By version. The manager may drop these, but they never have to be read again. So a request
        # ends with the weights that it began with, even after preemption.
        self.held: dict[int, LoRAModel | AdapterFailure] = {}
        self._pinned: dict[int, LoRAModel] = {}  # by the user's id

    def read(self, version: AdapterVersion, unchanged: str) -> Reading:
        """Checks a new version. It is kept too, unless its digest is `unchanged`."""
        digest, adapter = self._read(version)
        if isinstance(adapter, AdapterFailure):
            return Reading(failure=str(adapter))
        if digest != unchanged:
            self._manager.keep(adapter, self.held)
        return Reading(digest)

    def hold(self, version: AdapterVersion) -> None:
        if version.lora_int_id not in self.held:
            self.held[version.lora_int_id] = self._fetch(version)

    def release_all_but(self, versions: Collection[int]) -> None:
        self.held = {number: one for number, one in self.held.items() if number in versions}

    def assign_slots(self, versions: Iterable[int]) -> dict[int, int]:
        """The slot of each of these held versions, except those that have failed."""
        held = (self.held[number] for number in versions)
        return self._manager.assign_slots([one for one in held if isinstance(one, LoRAModel)])

    def pin(self, adapter_id: int, version: AdapterVersion) -> str:
        """Returns why it cannot be pinned, if so. It may still lose its slot to other adapters."""
        if len(self._pinned.keys() - {adapter_id}) >= self._manager.capacity:
            return "No more LoRA adapters can be pinned. Remove one, or raise --max-cpu-loras."
        adapter = self._fetch(version)
        if isinstance(adapter, AdapterFailure):
            return str(adapter)
        self._pinned[adapter_id] = adapter
        return ""

    def drop(self, adapter_id: int, versions: Iterable[int]) -> None:
        self._pinned.pop(adapter_id, None)
        for number in versions:
            self._manager.remove_adapter(number)

    def _fetch(self, version: AdapterVersion) -> LoRAModel | AdapterFailure:
        if version.failure:
            return AdapterFailure(version.failure)
        at_hand = {one.id: one for one in self._pinned.values()} | self._manager.list_adapters()
        if found := self.held.get(version.lora_int_id) or at_hand.get(version.lora_int_id):
            return found
        digest, adapter = self._read(version)
        if isinstance(adapter, LoRAModel) and digest != version.digest:
            return failure_of(version, _CHANGED)
        return adapter

    def _read(self, version: AdapterVersion) -> tuple[str, LoRAModel | AdapterFailure]:
        """Returns the digest too. If any rank cannot use the adapter, all of them say so."""
        digest, problem, absent = "", "", set[str]()
        try:
            files = read_files(version, self._max_rank, self._dtype)
            digest, (layers, absent) = files.digest, self._placement.place(files.factors)
        except AdapterError as error:
            problem = str(error)
        except Exception as error:  # whatever is wrong with one adapter, the engine must live
            logger.exception("Reading the LoRA adapter at %s failed.", version.lora_path)
            problem = f"reading it raised {type(error).__name__}: {error}"
        stages = gather(gather((digest, problem, absent), get_tp_group()), get_pp_group())
        digests, problems, absences = zip(
            *(rank for stage in stages for rank in stage), strict=True
        )
        if problem := next(filter(None, problems), ""):
            return "", failure_of(version, problem)
        if len(set(digests)) > 1:
            return "", failure_of(version, "the ranks have read different files from its path.")
        if nowhere := set.intersection(*absences):
            problem = f"its module {min(nowhere)} matches no linear layer of the model."
            return "", failure_of(version, problem)
        return digest, LoRAModel(version.lora_int_id, self._max_rank, layers)
