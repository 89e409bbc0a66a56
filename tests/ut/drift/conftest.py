from importlib.util import find_spec
from pathlib import Path
from textwrap import dedent

import pytest

from backend_plugin.compat.drift.analysis import compare
from backend_plugin.compat.drift.sources import SourceFile, Sources
from tests.support.drift_messages import PLUGIN_SIDE, VLLM_SIDE


@pytest.fixture(scope="session")
def installed_vllm():
    return Path(find_spec("vllm").origin).parent


@pytest.fixture(scope="session")
def compare_texts():
    """Compares a plugin and a vLLM that are each given as {path: source}."""

    def sources(package, texts):
        files = {f"{package}/{path}": dedent(text).encode for path, text in texts.items()}
        return Sources({path: SourceFile(path, read) for path, read in files.items()})

    def run(plugin, vllm, patches=(), version="0.35.0"):
        plugin, vllm = (
            {"messages.py": PLUGIN_SIDE, **plugin},
            {"messages.py": VLLM_SIDE, "sampling.py": "class SamplingParams: seed = 0", **vllm},
        )
        return compare(sources("backend_plugin", plugin), patches, sources("vllm", vllm), version)

    return run
