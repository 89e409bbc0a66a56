from importlib.util import find_spec
from pathlib import Path
from textwrap import dedent

import pytest

from backend_plugin.compat.drift.analysis import compare
from backend_plugin.compat.drift.sources import SourceFile, Sources

# The least that the checks of message fields need, on each side.
VLLM_MESSAGES = """
    class SchedulerOutput:
        step = 0
    class SamplingParams:
        seed = 0
"""
PLUGIN_MESSAGES = """
    from vllm.messages import SamplingParams, SchedulerOutput
    HANDLED_FIELDS = {"seed"}
    REFUSED_FIELDS = {}
    def read(output: SchedulerOutput, params: SamplingParams):
        return output.step, params.seed
"""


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
            {"messages.py": PLUGIN_MESSAGES, **plugin},
            {"messages.py": VLLM_MESSAGES, **vllm},
        )
        return compare(sources("backend_plugin", plugin), patches, sources("vllm", vllm), version)

    return run
