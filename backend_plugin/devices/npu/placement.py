"""Which chip a rank runs on."""

import os
from collections.abc import Sequence

from backend_plugin.core.errors import PluginError, UnsupportedError
from backend_plugin.devices.npu.vendor import VISIBLE_DEVICES


def chip_index(local_rank: int, ranks: int, assigned: Sequence[int] | None, count: int) -> int:
    """The rank's index among the `count` visible chips.

    `assigned` holds the physical ids that Ray or --device-ids chose, by local rank.
    """
    index = local_rank
    if assigned is not None:
        if local_rank >= len(assigned):
            raise PluginError(
                f"Rank {local_rank} has no NPU among {list(assigned)}. Give --device-ids one for "
                "each rank on this machine."
            )
        index = _visible_index(assigned[local_rank])
    if index >= count:
        raise PluginError(
            f"Rank {local_rank} needs NPU {index}, but only {count} can be seen. Lower the "
            f"parallel sizes, or list more chips in {VISIBLE_DEVICES}."
        )
    if ranks > 1 and index != local_rank:
        # vLLM's process groups would still put their tensors on the chip numbered `local_rank`.
        raise UnsupportedError(
            f"rank {local_rank} on NPU {index}", f"Choose the chips with {VISIBLE_DEVICES} alone."
        )
    return index


def _visible_index(physical: int) -> int:
    if not (text := os.environ.get(VISIBLE_DEVICES)):
        return physical
    visible = text.split(",")
    if str(physical) not in visible:
        raise PluginError(f"NPU {physical} is assigned, but {VISIBLE_DEVICES}={text} hides it.")
    return visible.index(str(physical))
