"""These tests need the environment that `make test-npu` builds."""

from contextlib import ExitStack

import pytest

from tests.npu.serving import activate, ascend


@pytest.fixture(autouse=True, scope="session")
def _activated():
    activate()


@pytest.fixture
def start():
    """Call it with fields of `Kernels`, for the device and its pretend runtime."""
    with ExitStack() as undo:
        yield lambda **stack: undo.enter_context(ascend(**stack))
