"""What the comparison found."""

from dataclasses import dataclass
from enum import StrEnum


class Kind(StrEnum):
    MOVED = "moved"
    VANISHED = "vanished"
    CALL = "call"
    OVERRIDE = "override"
    ABSTRACT_METHOD = "abstract-method"
    UNCALLED_HOOK = "uncalled-hook"
    SCHEDULER_FIELD = "scheduler-field"
    SAMPLING_FIELD = "sampling-field"
    PATCH_SIGNATURE = "patch-signature"
    PATCH_OBSOLETE = "patch-obsolete"
    UNCHECKED = "unchecked"


@dataclass(frozen=True, order=True)
class Finding:
    file: str  # ours
    line: int
    kind: Kind
    symbol: str  # usually vLLM's, as "module:Outer.inner"
    detail: str  # completes a sentence that starts with the symbol
    breaks: bool = True

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.symbol} {self.detail} [{self.kind}]"


@dataclass(frozen=True)
class Report:
    version: str
    version_is_assumed: bool
    findings: tuple[Finding, ...]
    patches: dict[str, bool]  # by name: whether it would apply
    gates: dict[str, bool]  # by name: whether it would be open

    @property
    def breaks(self) -> bool:
        return any(finding.breaks for finding in self.findings)
