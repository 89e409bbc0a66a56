"""vLLM fixes one device per process, so these tests run alone: `pytest tests/hpu`."""

import os
import sys
from pathlib import Path

import pytest

_HERE = Path(__file__).parent
_STAND_IN = str(_HERE / "stand_in")


def _asked_for(config):
    folder = config.invocation_params.dir
    return [(folder / x.split("::")[0]).resolve().is_relative_to(_HERE) for x in config.args]


def pytest_configure(config):
    asked = _asked_for(config)
    if any(asked) and not all(asked):
        raise pytest.UsageError("tests/hpu needs a process of its own.")
    if any(asked):
        sys.path.insert(0, _STAND_IN)
        path = [_STAND_IN, *filter(None, [os.environ.get("PYTHONPATH")])]
        os.environ.update(BACKEND_PLUGIN_DEVICE="hpu", PYTHONPATH=os.pathsep.join(path))
        import habana_frameworks  # noqa: F401


def pytest_ignore_collect(config):
    return None if any(_asked_for(config)) else True


@pytest.fixture
def device():
    from backend_plugin.host.current import current_device

    return current_device()


@pytest.fixture
def calls():
    """What the stand-in is asked during the test."""
    from habana_frameworks import calls

    calls.clear()
    return calls


@pytest.fixture
def lazy(monkeypatch, device):
    """The real bridge fixes its mode at import. Here one process tries both."""
    monkeypatch.setenv("PT_HPU_LAZY_MODE", "1")
    monkeypatch.setattr(device.bridge, "lazy", True)


@pytest.fixture
def watch(monkeypatch):
    """A `DeviceOps` that has seen the engine's warm-up."""
    from backend_plugin.host.padded_runner import PaddedModelRunner
    from tests.hpu.shapes import DeviceOps

    watch, warm_up = DeviceOps(), PaddedModelRunner.warm_up

    def watched(runner):
        with watch:
            warm_up(runner)

    monkeypatch.setattr(PaddedModelRunner, "warm_up", watched)
    return watch
