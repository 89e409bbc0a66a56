"""Gives each rank its card. The bridge reads the choice when the process first uses the device."""

import os
from collections.abc import Sequence

from backend_plugin.core.errors import PluginError
from backend_plugin.devices.hpu.vendor import MODULE_ID, VISIBLE_MODULES


def place_rank(local_rank: int, world_size: int, cards: int, assigned: Sequence[int] = ()) -> None:
    """`assigned` holds the modules that --device-ids or Ray chose, by local rank."""
    visible = _visible_modules()
    if world_size == 1 and not assigned:
        # Without a module id the bridge takes any free card, even one that is not visible.
        if not visible:
            return
        assigned = [int(given)] if (given := os.environ.get(MODULE_ID, "")).isdecimal() else []
    modules = list(map(str, assigned or visible or range(cards)))
    if local_rank >= len(modules):
        raise PluginError(
            f"Rank {local_rank} of this machine needs a Gaudi card, but only {len(modules)} can be "
            f"seen. Lower the parallel sizes, or list more modules in {VISIBLE_MODULES}."
        )
    if visible and modules[local_rank] not in visible:
        raise PluginError(
            f"Module {modules[local_rank]} is assigned, but {VISIBLE_MODULES} hides it."
        )
    if (given := os.environ.setdefault(MODULE_ID, modules[local_rank])) != modules[local_rank]:
        raise PluginError(
            f"{MODULE_ID}={given} would keep this rank from its card, {modules[local_rank]}. "
            f"Unset it, and choose cards with {VISIBLE_MODULES}."
        )


def _visible_modules() -> list[str]:
    if not (text := os.environ.get(VISIBLE_MODULES, "").strip()):
        return []
    modules = [module.strip() for module in text.split(",")]
    if not all(map(str.isdecimal, modules)) or len(set(modules)) < len(modules):
        raise PluginError(f"{VISIBLE_MODULES} must list distinct module ids, as 0,1, not {text!r}.")
    return modules
