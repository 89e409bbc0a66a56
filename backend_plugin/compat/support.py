"""Decides whether the installed vLLM can be used."""

from importlib.util import find_spec
from pathlib import Path

from backend_plugin.compat.versions import INSTALLED, SUPPORTED_RELEASES, VLLM, is_open, version_is
from backend_plugin.core.errors import PluginError
from backend_plugin.core.log import warn_once

SUPPORTED_RANGE = f"{SUPPORTED_RELEASES[0]} to {SUPPORTED_RELEASES[-1]}"
_BREAKS_NAMED = 10


def require_usable_vllm() -> None:
    """Raise PluginError if the plugin cannot work with the installed vLLM.

    This imports nothing from vLLM, so a mismatch is reported before it causes an import error.
    """
    if any(map(version_is, SUPPORTED_RELEASES)):
        return
    found = f"vllm-backend-plugin supports vLLM {SUPPORTED_RANGE}, and this is {INSTALLED.version}"
    if is_open(VLLM.before(SUPPORTED_RELEASES[0])):
        raise PluginError(
            f"{found}. Install a supported release or, for a source build that misreports its "
            "version, set BACKEND_PLUGIN_VLLM_VERSION."
        )
    if breaks := _breaks():
        unnamed = len(breaks) - _BREAKS_NAMED
        listed = breaks[:_BREAKS_NAMED] + ([f"and {unnamed} more"] if unnamed > 0 else [])
        raise PluginError(
            f"{found}, which has changed what the plugin uses:\n  "
            + "\n  ".join(listed)
            + "\nInstall a supported release, or a newer plugin."
        )
    warn_once(f"{found}. It passes `backend-plugin drift`, but is untested.")


def _breaks() -> list[str]:
    from backend_plugin.compat.drift import find_drift

    spec = find_spec("vllm")
    if spec is None or spec.origin is None:
        raise PluginError(f"vLLM is not installed. Install a release from {SUPPORTED_RANGE}.")
    report = find_drift(Path(spec.origin).parent, version=INSTALLED.version)
    return [str(finding) for finding in report.findings if finding.breaks]
