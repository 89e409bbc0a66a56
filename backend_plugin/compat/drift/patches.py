"""Checks a declared patch against the candidate, as the registry would at start-up."""

import ast
from collections.abc import Iterator

from backend_plugin.compat.drift.candidate import Candidate
from backend_plugin.compat.drift.report import Finding, Kind
from backend_plugin.compat.drift.signatures import signature_of
from backend_plugin.compat.drift.sources import Sources
from backend_plugin.compat.drift.values import MISSING
from backend_plugin.core.patch import Patch

PATCH_PACKAGE = "backend_plugin.patches."


def declaring_module(patch: Patch, plugin: Sources) -> str:
    modules = [module for module in plugin.files if module.startswith(PATCH_PACKAGE)]
    declaring = plugin.search(patch.name, r"""\bname=["']WORD["']""")
    return next((module for module in declaring if module in modules), PATCH_PACKAGE + patch.name)


def check_patch(patch: Patch, plugin: Sources, candidate: Candidate) -> Iterator[Finding]:
    """Check the targets of a patch whose gate is open."""
    module = declaring_module(patch, plugin)

    def place(text: str) -> tuple[str, int]:
        lines = (
            node.lineno
            for node in ast.walk(plugin.tree(module))
            if (isinstance(node, ast.Constant) and node.value == text)
            or (isinstance(node, ast.keyword) and node.arg == text)
        )
        return plugin.files[module].path if module in plugin else module, max(lines, default=1)

    if patch.obsolete_when is not None and patch.obsolete_when.is_open(candidate):
        detail = f"would apply, but is no longer needed: {patch.obsolete_when.description}"
        yield Finding(*place("obsolete_when"), Kind.PATCH_OBSOLETE, patch.name, detail, False)
    for replacement in patch.replacements:
        target = replacement.target
        if (found := candidate.resolve(target)) is MISSING:
            kind, detail = candidate.explain_absence(target)
            yield Finding(*place(target), kind, target, detail)
        signature = signature_of(found, candidate.classes)
        if signature and not replacement.fits(signature.names):
            detail = f"takes {signature}; the patch expects ({', '.join(replacement.parameters)})"
            yield Finding(*place(target), Kind.PATCH_SIGNATURE, target, detail)
