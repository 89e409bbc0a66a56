"""Says what a copy of vLLM would break, by reading its source beside ours."""

from pathlib import Path

from backend_plugin.compat.drift.analysis import compare
from backend_plugin.compat.drift.report import Finding, Kind, Report
from backend_plugin.compat.drift.sources import open_candidate, plugin_sources
from backend_plugin.compat.patching import declared_patches

__all__ = ["Finding", "Kind", "Report", "find_drift"]


def find_drift(path: Path, version: str | None = None) -> Report:
    """`path` is a wheel, the `vllm` package or its parent. `version` overrides what it states."""
    with open_candidate(path) as (candidate, stated_version):
        return compare(plugin_sources(), declared_patches(), candidate, version or stated_version)
