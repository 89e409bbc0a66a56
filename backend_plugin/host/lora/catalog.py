"""The engine core's record of which weights each adapter stands for.

Users name an adapter by an id, a name and a path. All three can stay the same while the weights
change, so each load becomes an `AdapterVersion`, and a request keeps the one that it began with.
"""

from collections.abc import Mapping
from itertools import count
from weakref import WeakSet

from vllm.lora.request import LoRARequest
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.executor.abstract import Executor
from vllm.v1.request import Request, RequestStatus

from backend_plugin.host.lora.version import AdapterFailure, AdapterVersion


class AdapterCatalog:
    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._new_ids = count(1)
        # By the user's id, and then by name and path, with the latest load last. A request for the
        # earlier path of a reloaded adapter may still be on its way here.
        self._versions: dict[int, dict[tuple[str, str], AdapterVersion]] = {}
        self._pinned: set[int] = set()
        self._requests = WeakSet[Request]()

    def admit(self, request: Request) -> None:
        """Gives a new request its adapter's version. If there is none, the workers will fail it."""
        _tie(request, self._resolve(request.lora_request))
        self._requests.add(request)

    def add(self, adapter: LoRARequest) -> bool:
        if failure := self._resolve(adapter).failure:
            raise ValueError(failure)
        return True

    def remove(self, adapter_id: int) -> bool:
        versions = [one.lora_int_id for one in self._versions.pop(adapter_id, {}).values()]
        self._pinned.discard(adapter_id)
        self._executor.collective_rpc("drop_adapter", args=(adapter_id, versions))
        return bool(versions)

    def ids(self) -> set[int]:
        return set(self._versions)

    def pin(self, adapter_id: int) -> bool:
        if adapter_id not in self._versions:
            raise ValueError(f"No LoRA adapter with the id {adapter_id} is loaded.")
        *_, latest = self._versions[adapter_id].values()
        if failure := self._executor.collective_rpc("pin_adapter", args=(adapter_id, latest))[0]:
            raise ValueError(failure)
        self._pinned.add(adapter_id)
        return True

    def _resolve(self, adapter: LoRARequest) -> AdapterVersion:
        place = adapter.lora_name, adapter.lora_path
        versions = self._versions.get(adapter.lora_int_id, {})
        known = versions.get(place)
        if known and known.failure:
            # The files may be back by now. The new id keeps later requests away from the blocks
            # that the failed ones have left in the prefix cache.
            known = versions[place] = self._new_version(adapter, known.digest)
        if known and not adapter.load_inplace:
            return known

        version, unchanged = self._new_version(adapter), known.digest if known else ""
        readings = self._executor.collective_rpc("read_adapter", args=(version, unchanged))
        version.digest, version.failure = readings[0]
        if version.failure:
            return version
        if known and version.digest == unchanged:
            version = known
        elif known:
            self._move_queued_requests(known, version)
        versions.pop(place, None)
        self._versions[adapter.lora_int_id] = versions | {place: version}
        if adapter.lora_int_id in self._pinned:
            self._executor.collective_rpc("pin_adapter", args=(adapter.lora_int_id, version))
        return version

    def _move_queued_requests(self, old: AdapterVersion, new: AdapterVersion) -> None:
        """The workers hold no weights for them yet, and the files of the old ones are gone."""
        for request in self._requests:
            has_begun = request.num_computed_tokens or request.num_preemptions
            is_loading = request.status == RequestStatus.WAITING_FOR_REMOTE_KVS
            if request.lora_request is old and not (has_begun or is_loading):
                _tie(request, new)

    def _new_version(self, adapter: LoRARequest, digest: str = "") -> AdapterVersion:
        name, path = adapter.lora_name, adapter.lora_path
        return AdapterVersion(name, next(self._new_ids), path, digest=digest)


def _tie(request: Request, version: AdapterVersion) -> None:
    request.lora_request = version
    # Its blocks were hashed without this version.
    request.block_hashes.clear()
    request.update_block_hashes()


def retire_failed_versions(step: SchedulerOutput, failures: Mapping[str, str]) -> None:
    """Makes sure that a version which the workers could not read is never served again.

    A request fails in its first step, but still runs to the end of that step on the base model.
    The scheduler has by then cached its blocks under the version's id.
    """
    for new in step.scheduled_new_reqs:
        failure = failures.get(new.req_id)
        if isinstance(failure, AdapterFailure) and isinstance(new.lora_request, AdapterVersion):
            new.lora_request.failure = str(failure)
