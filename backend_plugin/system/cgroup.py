"""This process's memory and CPU limits, under cgroup v1 or v2."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from backend_plugin.core.errors import PluginError

_NUMBER = re.compile(r"-?[0-9]{1,20}")  # the kernel's numbers have at most 64 bits
_MEMBERSHIP = re.compile(r"^[0-9]+:(?P<controllers>[^:\n]*):(?P<group>.*)$", re.MULTILINE)
_MOUNT = re.compile(
    r"^(?:[^ \n]+ ){3}(?P<group>[^ \n]+) (?P<top>[^ \n]+) .*? - "
    r"(?P<kind>cgroup2?) [^ \n]* (?P<options>[^ \n]*)$",
    re.MULTILINE,
)


@dataclass(frozen=True)
class MemoryLimit:
    limit: int
    used: int  # without the page cache, which the kernel gives up on demand


def memory_limits(root: Path) -> list[MemoryLimit]:
    """The tightest limit on this process's group and on each of its visible ancestors."""
    limits = []
    for group in _groups(root, "memory"):
        stats = _stats(group / "memory.stat")
        # Above memory.high the kernel does not kill the process, but throttles it to a crawl.
        if caps := [*_numbers(group / "memory.max"), *_numbers(group / "memory.high")]:
            usage_file, prefix = "memory.current", ""
        elif caps := _numbers(group / "memory.limit_in_bytes"):
            # This is the only trace of a limit on an ancestor that the container cannot see.
            caps.append(stats.get("hierarchical_memory_limit", caps[0]))
            usage_file, prefix = "memory.usage_in_bytes", "total_"
        else:
            continue
        page_cache = sum(stats.get(prefix + key, 0) for key in ("inactive_file", "active_file"))
        used = max(sum(_numbers(group / usage_file)) - page_cache, 0)
        if binding := [cap for cap in caps if cap >= 0]:  # under v1, -1 means no limit
            limits.append(MemoryLimit(min(binding), used))
    return limits


def cpu_quota(root: Path) -> float | None:
    """The tightest quota, in CPUs."""
    quotas = []
    for group in _groups(root, "cpu"):
        numbers = _numbers(group / "cpu.max") or [
            *_numbers(group / "cpu.cfs_quota_us"),
            *_numbers(group / "cpu.cfs_period_us"),
        ]
        if len(numbers) == 2 and min(numbers) > 0:
            quotas.append(numbers[0] / numbers[1])
    return min(quotas, default=None)


def _groups(root: Path, controller: str) -> Iterator[Path]:
    """The directories of this process's group and of its visible ancestors."""
    paths = {
        name: PurePosixPath(line["group"])
        for line in _MEMBERSHIP.finditer(_read(root / "proc/self/cgroup"))
        for name in line["controllers"].split(",")
    }
    for mount in _MOUNT.finditer(_read(root / "proc/self/mountinfo")):
        if mount["kind"] == "cgroup2":
            own = paths.get("")
        elif controller in mount["options"].split(","):
            own = paths.get(controller)
        else:
            continue
        mounted_group, top = _unescape(mount["group"]), root / _unescape(mount["top"]).lstrip("/")
        # A container often mounts its own group as the top of the tree.
        inside = own is not None and own.is_relative_to(mounted_group) and ".." not in own.parts
        below = own.relative_to(mounted_group) if own and inside else PurePosixPath()
        yield from (top / level for level in (below, *below.parents))


def _unescape(path: str) -> str:
    """mountinfo escapes spaces and backslashes in octal, and systemd's names hold backslashes."""
    return re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), path)


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())  # it may list paths, in any encoding
    except FileNotFoundError:
        return ""
    except (OSError, ValueError) as error:
        raise PluginError(f"Cannot read the container's limits in {path}: {error}.") from error


def _numbers(path: Path) -> list[int]:
    """The file's integers. A file that is absent, or says `max`, has none."""
    words = _read(path).split()
    if words[:1] == ["max"]:
        return []
    if not all(map(_NUMBER.fullmatch, words)):
        shown = " ".join(words)[:80]
        raise PluginError(f"Cannot read the container's limits: {path} holds {shown!r}.")
    return list(map(int, words))


def _stats(path: Path) -> dict[str, int]:
    lines = (line.partition(" ") for line in _read(path).splitlines())
    return {key: int(value) for key, _, value in lines if _NUMBER.fullmatch(value)}
