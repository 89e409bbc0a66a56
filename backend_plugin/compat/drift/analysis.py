"""Runs every check of the plugin's source against a candidate, the copy of vLLM in question."""

import re
from collections.abc import Sequence

from packaging.version import Version

from backend_plugin.compat.drift.candidate import Candidate
from backend_plugin.compat.drift.expressions import Expressions
from backend_plugin.compat.drift.fields import (
    require_messages_traced,
    unknown_sampling_fields,
    unread_scheduler_fields,
)
from backend_plugin.compat.drift.guards import Guards
from backend_plugin.compat.drift.patches import check_patch, declaring_module
from backend_plugin.compat.drift.reachability import unreachable_lines
from backend_plugin.compat.drift.report import Report
from backend_plugin.compat.drift.sources import Sources
from backend_plugin.compat.drift.statements import Reader
from backend_plugin.compat.drift.subclasses import SubclassCheck
from backend_plugin.compat.drift.uses import Uses, attached_attributes
from backend_plugin.compat.gates import gate_states
from backend_plugin.compat.versions import SUPPORTED_RELEASES
from backend_plugin.core.gates import parse_version
from backend_plugin.core.patch import Patch

# A path such as "vllm.module:Name". The dot is required, because metrics are named "vllm:name".
_PATH_LITERAL = re.compile(r"vllm(\.\w+)+:\w+(\.\w+)*")
_IMPORTS_VLLM = r"^\s*(?:from|import) WORD\b"


def compare(
    plugin: Sources, patches: Sequence[Patch], vllm: Sources, version: str | None
) -> Report:
    candidate = Candidate(vllm, version or _next_snapshot())
    parse_version("vLLM", candidate.version)
    active = {patch.name: patch.gate.is_open(candidate) for patch in patches}
    idle = {declaring_module(patch, plugin) for patch in patches if not active[patch.name]}
    modules = [module for module in checked_modules(plugin) if module not in idle]

    uses = trace_uses(plugin, modules, candidate, active)
    require_messages_traced(uses)
    findings = {
        *uses.reported,
        *SubclassCheck(plugin, uses).findings(),
        *unread_scheduler_fields(uses),
        *unknown_sampling_fields(plugin, uses),
    }
    for patch in patches:
        findings.update(check_patch(patch, plugin, candidate) if active[patch.name] else ())
    gates = gate_states(candidate)
    return Report(candidate.version, not version, tuple(sorted(findings)), active, gates)


def trace_uses(
    plugin: Sources, modules: Sequence[str], candidate: Candidate, active_patches: dict[str, bool]
) -> Uses:
    trees = {plugin.files[module].path: plugin.tree(module) for module in modules}
    # Only a module that imports vLLM is taken to add attributes to vLLM's objects.
    adapters = set(plugin.search("vllm", _IMPORTS_VLLM)).intersection(modules)
    attached = {name for module in adapters for name in attached_attributes(plugin.tree(module))}
    uses = Uses(candidate, attached)
    guards = Guards(uses, active_patches)
    expressions = Expressions(uses, guards)
    Reader(plugin, uses, expressions).read(modules)
    for literal, file in expressions.literals.items():
        if literal not in guards.probed and _PATH_LITERAL.fullmatch(path := str(literal.value)):
            uses.file = file
            uses.require(literal.lineno, [path])
    if uses.reported:
        unreachable = unreachable_lines(trees, candidate.classes.dead)
        uses.reported[:] = [f for f in uses.reported if (f.file, f.line) not in unreachable]
    return uses


def checked_modules(plugin: Sources) -> list[str]:
    """All of the plugin except drift itself, so that no module can move out of its sight."""
    return [module for module in plugin.files if not f"{module}.".startswith(f"{__package__}.")]


def _next_snapshot() -> str:
    """A checkout that was never built states no version, and is most often vLLM's main."""
    newest = Version(SUPPORTED_RELEASES[-1])
    return f"{newest.major}.{newest.minor + 1}.0.dev0"
