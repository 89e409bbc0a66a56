"""These tests need the environment that `make test-npu` builds."""

from contextlib import ExitStack

import pytest
import torch

from tests.npu.serving import activate, ascend


@pytest.fixture(autouse=True, scope="session")
def _activated():
    activate()


@pytest.fixture
def start():
    """Call it with fields of `Kernels`, for the device and its kernels."""
    with ExitStack() as undo, torch.inference_mode():
        yield lambda **stack: undo.enter_context(ascend(**stack))
