"""Each family, with chunked prefill, prefix hits and preemption."""

import pytest

from tests.support.drafters import tiny_step
from tests.support.engine import on_device
from tests.support.scenarios import run_under_pressure
from tests.support.tiny_models import FAMILIES, tiny_model
from tests.support.truth import assert_matches_transformers


@pytest.mark.parametrize("name", [*FAMILIES, "step3.5"])
@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.version_sensitive), "reference"]
)
def test_family_agrees_with_transformers(device, name):
    model = tiny_step().folder if name == "step3.5" else tiny_model(name)
    assert_matches_transformers(model, on_device(device, run_under_pressure, model, device))
