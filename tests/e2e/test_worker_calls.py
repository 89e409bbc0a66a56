"""Calls that a worker refuses leave the engine serving."""

import pytest

from backend_plugin.core.errors import UnsupportedError
from tests.support.engine import generate
from tests.support.patches import forced
from tests.support.scenarios import small_engine
from tests.support.tiny_models import tiny_model
from tests.support.truth import assert_matches_transformers, random_prompts

pytestmark = pytest.mark.version_sensitive


def test_a_refused_sleep_leaves_the_scheduler_running():
    with small_engine(tiny_model("llama")) as llm:
        for level in (1, 2):
            with pytest.raises(UnsupportedError, match="sleep mode"):
                llm.sleep(level)
        assert not llm.llm_engine.is_sleeping()
        assert_matches_transformers(tiny_model("llama"), generate(llm, random_prompts(9)))
        with forced("sleep_refused_first", False), pytest.raises(UnsupportedError):
            llm.sleep(1)
        assert llm.llm_engine.is_sleeping()


def test_a_refusal_keeps_the_ranks_replies_in_step():
    with small_engine(tiny_model("llama"), pipeline_parallel_size=2) as llm:
        for call, cause in (
            ("reload_weights", "reloading weights"),
            ("profile", "profiler is off"),
        ):
            with pytest.raises(RuntimeError, match=cause):
                llm.collective_rpc(call)
        assert llm.collective_rpc("probe_forward") == [None, None]
        assert_matches_transformers(tiny_model("llama"), generate(llm, random_prompts(9)))
