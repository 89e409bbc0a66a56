"""The requests of docs/requests.md on the padded runner."""

import pytest

from backend_plugin.host.padded_runner import PaddedModelRunner
from tests.support import special_requests as special
from tests.support.engine import runner_of


@pytest.mark.exhaustive
def test_every_kind_of_request_matches_transformers(lazy):
    with special.engine_for_everything(additional_config={"bucket_growth": 1000}) as llm:
        assert isinstance(runner_of(llm), PaddedModelRunner)
        special.check_under_pressure(llm, special.cases())
