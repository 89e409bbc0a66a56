"""This process's memory and CPU limits, under cgroup v1 or v2."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from backend_plugin.core.errors import PluginError

# Per version: the limit's file, the usage's file, and memory.stat's keys for the page cache.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ("inactive_file", "active_file")),
    (
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_inactive_file", "total_active_file"),
    ),
)


@dataclass(frozen=True)
class MemoryLimit:
    limit: int
    used: int  # without the page cache, which the kernel gives up on demand


def memory_limits(root: Path) -> list[MemoryLimit]:
    """Every limit on this process's group and its ancestors."""
    limits = []
    for group in _groups(root, "memory"):
        for limit_file, usage_file, cache_keys in _MEMORY_FILES:
            if limit := _numbers(group / limit_file):
                usage = sum(_numbers(group / usage_file))
                stats = dict(line.split() for line in _read(group / "memory.stat").splitlines())
                page_cache = sum(int(stats.get(key, 0)) for key in cache_keys)
                limits.append(MemoryLimit(limit[0], max(usage - page_cache, 0)))
    return limits


def cpu_quota(root: Path) -> float | None:
    """The tightest quota, in CPUs."""
    quotas = []
    for group in _groups(root, "cpu"):
        numbers = _numbers(group / "cpu.max") or [
            *_numbers(group / "cpu.cfs_quota_us"),
            *_numbers(group / "cpu.cfs_period_us"),
        ]
        if len(numbers) == 2 and numbers[0] > 0:
            quotas.append(numbers[0] / numbers[1])
    return min(quotas, default=None)


def _groups(root: Path, controller: str) -> Iterator[Path]:
    """The directories of this process's group and of its visible ancestors."""
    paths: dict[str, PurePosixPath] = {}
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        paths.update(dict.fromkeys(controllers.split(","), PurePosixPath(path)))
    for line in _read(root / "proc/self/mountinfo").splitlines():
        mount, _, filesystem = (part.split() for part in line.partition(" - "))
        if filesystem[0] == "cgroup2":
            own = paths.get("")
        elif filesystem[0] == "cgroup" and controller in filesystem[-1].split(","):
            own = paths.get(controller)
        else:
            continue
        mounted_group, top = mount[3], root / mount[4].lstrip("/")
        # A container often mounts its own group as the top of the tree.
        inside = own is not None and own.is_relative_to(mounted_group) and ".." not in own.parts
        below = own.relative_to(mounted_group) if own and inside else PurePosixPath()
        yield from (top / level for level in (below, *below.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except FileNotFoundError:
        return ""
    except OSError as error:
        raise PluginError(f"Cannot read the container's limits: {error}. Allow it.") from error


def _numbers(path: Path) -> list[int]:
    """The file's integers. A file that is absent, or says `max`, has none."""
    words = _read(path).split()
    try:
        return [] if words[:1] == ["max"] else [int(word) for word in words]
    except ValueError:
        raise PluginError(f"Cannot read the container's limits: {path} holds {words}.") from None
