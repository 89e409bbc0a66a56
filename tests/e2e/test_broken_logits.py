"""Logits that hold NaN never pass for an answer."""

import math
import shutil

import pytest
from safetensors.torch import load_file, save_file

from backend_plugin.core.errors import PluginError
from tests.support.engine import counter, generate, runner_of
from tests.support.scenarios import small_engine
from tests.support.tiny_models import tiny_model
from tests.support.truth import assert_matches_transformers

pytestmark = pytest.mark.version_sensitive

POISON = 7
PROMPTS = [[20, POISON, 21], [20, 21]]


def with_nan(folder, tensor, row):
    shutil.copytree(tiny_model("llama"), folder, dirs_exist_ok=True)
    tensors = load_file(f"{tiny_model('llama')}/model.safetensors")
    tensors[tensor][row] = math.nan
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture
def poisoned(tmp_path):
    return with_nan(tmp_path, "model.embed_tokens.weight", POISON)


def test_warm_up_refuses_a_damaged_model(tmp_path):
    damaged = with_nan(tmp_path, "model.layers.1.mlp.up_proj.weight", 3)
    with pytest.raises(PluginError, match="logits are NaN"), small_engine(damaged):
        pass


def test_warm_up_does_not_judge_a_model_by_its_padding_token(tmp_path):
    with small_engine(with_nan(tmp_path, "model.embed_tokens.weight", 0)) as llm:
        assert_matches_transformers(tiny_model("llama"), generate(llm, PROMPTS))


def test_by_default_the_request_fails_alone(poisoned):
    with small_engine(poisoned, num_gpu_blocks_override=5, max_model_len=32) as llm:
        broken, sound = generate(llm, PROMPTS)
        assert (broken.outputs[0].finish_reason, list(broken.outputs[0].token_ids)) == ("error", [])
        assert "NaN" in broken.outputs[0].stop_reason
        # Later requests get the blocks that the NaNs were written to.
        later = [generate(llm, [[30, n]])[0] for n in range(40, 44)]
        assert_matches_transformers(tiny_model("llama"), [sound, *later])
        assert llm.collective_rpc("probe_forward") == [None]
        runner_of(llm).model.model.norm.weight.data[0] = math.nan
        assert "NaN" in llm.collective_rpc("probe_forward")[0]


def test_counted_nans_become_a_metric(poisoned, monkeypatch):
    monkeypatch.setenv("VLLM_COMPUTE_NANS_IN_LOGITS", "1")
    with small_engine(poisoned) as llm:
        assert [out.outputs[0].finish_reason for out in generate(llm, PROMPTS)] == ["length"] * 2
        assert counter(llm, "corrupted_requests") == 1


def test_nans_stop_the_engine_on_request(poisoned, monkeypatch):
    monkeypatch.setenv("VLLM_RAISE_ON_LOGIT_NANS", "1")
    with small_engine(poisoned) as llm:
        assert generate(llm, PROMPTS[1:])[0].finished
        with pytest.raises(RuntimeError, match="NaNs detected in logits"):
            generate(llm, PROMPTS)
