"""One generation through the whole stack, so that `make test-quick` notices a broken engine.

tests/e2e does the same for every model family and device.
"""

from tests.support.scenarios import run_under_pressure
from tests.support.tiny_models import tiny_model
from tests.support.truth import assert_matches_transformers


def test_a_tiny_llama_agrees_with_transformers_under_chunking_prefix_hits_and_preemption():
    model = tiny_model("llama")
    assert_matches_transformers(model, run_under_pressure(model, "cpu"))
