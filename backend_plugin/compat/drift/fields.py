"""Finds the fields of vLLM's messages that we would ignore."""

import ast
from collections.abc import Iterator

from backend_plugin.compat.drift.exemptions import IGNORED_SCHEDULER_FIELDS
from backend_plugin.compat.drift.report import Finding, Kind
from backend_plugin.compat.drift.sources import Sources
from backend_plugin.compat.drift.syntax import bindings
from backend_plugin.compat.drift.uses import Uses
from backend_plugin.compat.drift.values import Class
from backend_plugin.core.errors import PluginError

_MESSAGES = (
    "SchedulerOutput",
    "NewRequestData",
    "CachedRequestData",
    "GrammarOutput",
    "SamplingParams",
)
# These are read from our source, because importing their module would import vLLM.
_SAMPLING_LISTS = ("HANDLED_FIELDS", "REFUSED_FIELDS")


def require_messages_traced(uses: Uses) -> None:
    """Raise if no read of a message was traced, since its checks would then pass quietly.

    If a break was found, that is reported instead, because the class may be gone from vLLM.
    """
    traced = {cls.node.name for cls in uses.reads}
    for name in _MESSAGES:
        if name not in traced and not any(finding.breaks for finding in uses.reported):
            raise PluginError(
                f"drift finds no code in the plugin that reads a {name}, so it cannot check that "
                f"class's fields. Annotate the variable that holds one as {name}."
            )


def scheduler_messages(uses: Uses) -> list[Class]:
    """SchedulerOutput, and the records that we read and that are defined beside it."""
    modules = {cls.module for cls in uses.reads if cls.node.name == "SchedulerOutput"}
    return [cls for cls in uses.reads if cls.module in modules and uses.classes.is_record(cls)]


def unread_scheduler_fields(uses: Uses) -> Iterator[Finding]:
    for cls in scheduler_messages(uses):
        read = uses.reads[cls]
        ignored = IGNORED_SCHEDULER_FIELDS.get(cls.node.name, {})
        for name in uses.classes.fields(cls):
            if name not in read and name not in ignored and not name.startswith("_"):
                detail = "is a field that we neither read nor list in IGNORED_SCHEDULER_FIELDS"
                place = next(iter(read.values()))
                yield Finding(*place, Kind.SCHEDULER_FIELD, f"{cls.path}.{name}", detail)


def unknown_sampling_fields(plugin: Sources, uses: Uses) -> Iterator[Finding]:
    module = _module_with_sampling_lists(plugin)
    defined = bindings(plugin.tree(module).body)
    lists = [defined[name][0].statement for name in _SAMPLING_LISTS]
    known = {part.value for node in lists for part in ast.walk(node) if type(part) is ast.Constant}
    place = plugin.files[module].path, lists[0].lineno
    detail = "is a field that we do not know: a request that sets it is refused"
    for cls in (cls for cls in uses.reads if cls.node.name == "SamplingParams"):
        for name in uses.classes.fields(cls):
            if name not in known and not name.startswith("_"):
                yield Finding(*place, Kind.SAMPLING_FIELD, f"{cls.path}.{name}", detail, False)


def _module_with_sampling_lists(plugin: Sources) -> str:
    homes = [set(plugin.search(name, r"^WORD\b *[:=]")) for name in _SAMPLING_LISTS]
    if len(found := set.intersection(*homes)) != 1:
        raise PluginError(
            f"drift needs one module of the plugin that defines {' and '.join(_SAMPLING_LISTS)}, "
            f"and finds {len(found)}. If they were renamed, change {__name__} too."
        )
    return found.pop()
