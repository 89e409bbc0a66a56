"""Lets an engine with several ranks shut down after a call to its workers has failed."""

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

from backend_plugin.compat.versions import VLLM
from backend_plugin.core.patch import Patch, Replacement

if TYPE_CHECKING:
    from vllm.distributed.device_communicators.shm_broadcast import MessageQueue


def _keep_members(shutdown: Callable[..., None]) -> Callable[..., None]:
    def shutdown_and_keep_members(self: "MessageQueue") -> None:
        shutdown(self)
        # Another thread may still use the sockets, so they cannot be closed here. This copy keeps
        # them from the cycle collector. Reference counts then free them before their context.
        members = dict(vars(self))
        weakref.finalize(self, members.clear)

    return shutdown_and_keep_members


PATCH = Patch(
    name="queue_sockets_close_first",
    reason=(
        "The traceback of a failed call leaves the workers' queues in a reference cycle. The "
        "collector ends their ZeroMQ context before its sockets, which blocks for ever."
    ),
    remove_when="vLLM 0.31 is no longer supported. Later releases close the sockets first.",
    upstream=(
        "https://github.com/vllm-project/vllm/blob/v0.31.0/"
        "vllm/distributed/device_communicators/shm_broadcast.py"
    ),
    gate=VLLM.before("0.32"),
    replacements=(
        Replacement(
            "vllm.distributed.device_communicators.shm_broadcast:MessageQueue.shutdown",
            ("self",),
            _keep_members,
        ),
    ),
)
