import gzip
import json
from collections import Counter

import pytest

from backend_plugin.core.errors import PluginError, UnsupportedError
from tests.support.engine import assert_same, engine, generate, greedy, runner_of
from tests.support.scenarios import PROMPTS
from tests.support.tiny_models import tiny_model


def profiled(folder, **settings):
    config = {"profiler": "torch", "torch_profiler_dir": str(folder), **settings}
    return engine(tiny_model("qwen3-moe"), skip_tokenizer_init=True, profiler_config=config)


@pytest.mark.version_sensitive
def test_a_trace_shows_each_op_of_a_replayed_pass(tmp_path):
    with profiled(tmp_path, torch_profiler_with_stack=False) as llm:
        before = generate(llm, PROMPTS[1:2], greedy(9))
        model_calls = []
        runner_of(llm).model.register_forward_hook(lambda *_: model_calls.append(1))
        for prefix in ("first", "second"):
            llm.start_profile(prefix)
            assert_same(generate(llm, PROMPTS[1:2], greedy(9)), before, tolerance=0)
            llm.stop_profile()
        with pytest.raises(PluginError, match="cannot be part of a file's name"):
            llm.collective_rpc("profile", args=(True, "../outside"))
    assert len(model_calls) == 2  # only the prompts, which are too few to be recorded
    (trace,) = tmp_path.glob("second_*.json.gz")
    events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    timed = Counter(event["name"] for event in events if event.get("dur", 0) > 0)
    assert timed["backend_plugin::mix_experts"] == timed["backend_plugin::choose_experts"] == 2 * 9
    assert timed["step of 1 tokens in 1 requests"] == 8


def test_the_activities_of_a_gpu_are_refused(tmp_path):
    with (
        pytest.raises(UnsupportedError, match="profiling the activity CUDA"),
        profiled(tmp_path, torch_profiler_activities=["CPU", "CUDA"]),
    ):
        pass
