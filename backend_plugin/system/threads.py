"""Decides which CPUs a rank runs on, and with how many threads.

The worker, its log and `doctor` all take the answer from `thread_budget`.
"""

import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import groupby

from backend_plugin.core.errors import PluginError
from backend_plugin.core.log import warn_once
from backend_plugin.system.machine import Machine

_BIND = "VLLM_CPU_OMP_THREADS_BIND"
_RESERVE = "VLLM_CPU_NUM_OF_RESERVED_CPU"
_CPU_RANGE = re.compile(r"\s*([0-9]{1,5})\s*(?:-\s*([0-9]{1,5})\s*)?")


@dataclass(frozen=True)
class ThreadBudget:
    cpus: frozenset[int]
    threads: int
    is_default: bool  # False if the user chose the count, which must then stay as it is


def thread_budget(
    machine: Machine,
    option: int | None,
    on_cpu: bool,
    ranks: int | None = 1,
    rank: int = 0,
    ignore_omp: bool = False,
    bound: Sequence[set[int]] | None = None,
) -> ThreadBudget:
    """The CPUs and the thread count of `rank`, which is one of `ranks` on this machine.

    If `ranks` is None, there is one rank for each list in VLLM_CPU_OMP_THREADS_BIND, or else one.
    `option` is the `threads` option. `on_cpu` says that the CPUs run the model, and do not just
    drive an accelerator. Only then do ranks get CPUs of their own, and vLLM's CPU variables apply.
    `ignore_omp` says that OMP_NUM_THREADS is not the user's choice. `bound` has each rank's CPUs
    under --numa-bind.
    """
    mask = os.sched_getaffinity(0)
    binding = (os.environ.get(_BIND, "").strip() or "auto") if on_cpu else "nobind"
    ranks = ranks or binding.count("|") + 1
    if bound and binding != "auto":
        raise PluginError(f"Both --numa-bind and {_BIND} choose the ranks' CPUs. Keep only one.")
    if binding not in ("auto", "nobind", "all"):
        cpus = listed_cpus(f"{_BIND}={binding}", binding.split("|"), ranks)[rank]
        # As in vLLM's CPU build, the list outranks OMP_NUM_THREADS.
        chosen: int | None = machine.within_quota(len(cpus), ranks)
        return _budget(machine, cpus, ranks, option, chosen, default=0)

    shares = bound or machine.divide_cpus(ranks)
    if shares is None:
        warn_once(f"The {ranks} ranks on this machine outnumber its CPUs, and will take turns.")
    share = shares[rank] if shares else mask
    default = machine.default_threads(share, ranks) if shares else 1
    if binding == "auto":
        reserved = _count_in(_RESERVE, least=0) or 0
        default = max(1, default - -(-reserved // ranks))
    chosen = None if option or ignore_omp else _count_in("OMP_NUM_THREADS", least=1)
    return _budget(machine, share if binding == "auto" else mask, ranks, option, chosen, default)


def format_cpus(cpus: Collection[int]) -> str:
    """As taskset writes them: 0-3,8."""
    runs = groupby(enumerate(sorted(cpus)), lambda pair: pair[1] - pair[0])
    ranges = ([cpu for _, cpu in run] for _, run in runs)
    return ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in ranges)


def _budget(
    machine: Machine,
    cpus: set[int],
    ranks: int,
    option: int | None,
    chosen: int | None,
    default: int,
) -> ThreadBudget:
    """The option outranks a count `chosen` by a variable, which outranks the default."""
    if option and option > len(cpus):
        raise PluginError(
            f"--additional-config asks for {option} threads, but this process may run on "
            f"{len(cpus)} CPUs. Lower threads, or leave it out."
        )
    threads = option or chosen or default
    if (allowed := machine.within_quota(threads, ranks)) < threads:
        source = "The threads option" if option else "OMP_NUM_THREADS"
        warn_once(
            f"{source} asks for {threads} threads, but the container's CPU quota keeps only "
            f"{allowed} running. Leave it out, or steps will stall whenever the quota runs out."
        )
    return ThreadBudget(frozenset(cpus), threads, is_default=not (option or chosen))


def listed_cpus(setting: str, texts: Sequence[str], ranks: int) -> list[set[int]]:
    """Parses a list of CPUs for each rank. `setting` is how the user gave them."""

    def refusal(fault: str) -> PluginError:
        return PluginError(f"{setting} {fault}. Correct it, or unset it.")

    mask, lists = os.sched_getaffinity(0), list[set[int]]()
    for text in texts:
        lists.append(set())
        for part in text.split(","):
            bounds = _CPU_RANGE.fullmatch(part)
            if not bounds or not (cpus := range(int(bounds[1]), int(bounds[2] or bounds[1]) + 1)):
                raise refusal("is not auto, nobind, or lists of CPUs such as 0-15,32|16-31")
            if not mask.issuperset(cpus):
                raise refusal(f"names CPUs beyond those of this process, {format_cpus(mask)}")
            lists[-1].update(cpus)
    if len(lists) != ranks:
        raise refusal(f"has {len(lists)} lists of CPUs, for {ranks} ranks on this machine")
    return lists


def _count_in(variable: str, least: int) -> int | None:
    if not (text := os.environ.get(variable, "").strip()):
        return None
    # OpenMP accepts a list with a count for each level of nesting. We use only the first.
    count = re.fullmatch(r"([0-9]{1,6})\s*(,.*)?", text)
    if not count or int(count[1]) < least:
        raise PluginError(f"{variable} must be an integer of at least {least}, not {text!r}.")
    return int(count[1])
