"""The installed vLLM's version, and the releases that we support."""

from contextlib import suppress
from importlib import metadata

from backend_plugin.compat import probes
from backend_plugin.core.errors import PluginError
from backend_plugin.core.gates import Component, Facts, Gate
from backend_plugin.settings import Variables

# .github/lanes.json lists them too, but is not in the wheel. A test checks that the two agree.
SUPPORTED_RELEASES = ("0.31.0", "0.32.0", "0.33.0", "0.34.0", "0.35.0")

VLLM = Component("vLLM", lambda facts: facts.version)


class InstalledVllm:
    has_symbol = staticmethod(probes.has_symbol)
    has_parameter = staticmethod(probes.has_parameter)

    @property
    def version(self) -> str:
        """Read from the package's metadata, which works even where importing vLLM does not."""
        if override := Variables.read().vllm_version:
            return override
        with suppress(metadata.PackageNotFoundError):
            return metadata.version("vllm")
        # Repackaged builds go by other names. Finding them takes a second, so it comes last.
        for distribution in metadata.packages_distributions().get("vllm", ()):
            return metadata.version(distribution)
        raise PluginError(
            "vLLM is not installed. Install it, or, for a source tree on PYTHONPATH, set "
            "BACKEND_PLUGIN_VLLM_VERSION to the release that it is closest to."
        )


INSTALLED: Facts = InstalledVllm()


def is_open(gate: Gate) -> bool:
    return gate.is_open(INSTALLED)


def version_is(release: str) -> bool:
    return is_open(VLLM.version_is(release))
