"""The KV connector's head counts, from configs as models publish them and vLLM's own reading."""

import json
from types import SimpleNamespace

import pytest
import torch
from vllm.config import ModelConfig
from vllm.transformers_utils.config import get_config, get_hf_text_config
from vllm.v1.kv_cache_interface import AttentionSpec, MLAAttentionSpec

from backend_plugin.compat.patching import patch_is_active
from backend_plugin.core.errors import PluginError
from backend_plugin.host.cache.planner import read_group
from backend_plugin.host.connector.heads import total_kv_heads
from backend_plugin.host.model_runner import PluginModelRunner
from tests.support.patches import forced
from tests.support.scenarios import speculating_engine
from tests.support.tiny_models import tiny_model


def heads(model_type, queries, keys=None, **more):
    named = {} if keys is None else {"num_key_value_heads": keys}
    return {"model_type": model_type, "num_attention_heads": queries, **named, **more}


def nested(model_type, key, inner, **more):
    return {"model_type": model_type, key: inner, **more}


def thinker(name, queries):
    text = heads(f"{name}_text", queries, 4)
    return nested(name, "thinker_config", nested(f"{name}_thinker", "text_config", text))


QWEN_VL = heads("qwen2_5_vl_text", 28, 4)
FALCON = {"multi_query": True, "hidden_size": 64 * 71 * 128}

# A model's config, and the heads in its cache.
MODELS = {
    "Qwen3-32B": (heads("qwen3", 64, 8), 8),
    "Qwen2.5-VL-7B (flat)": (heads("qwen2_5_vl", 28, 4), 4),
    "Qwen2.5-VL-7B (nested)": (heads("qwen2_5_vl", 28, 4, text_config=QWEN_VL), 4),
    "Qwen3-VL-8B": (nested("qwen3_vl", "text_config", heads("qwen3_vl_text", 32, 8)), 8),
    "Qwen3-Omni-30B-A3B": (thinker("qwen3_omni_moe", 32), 4),
    "Qwen2.5-Omni-7B": (thinker("qwen2_5_omni", 28), 4),
    "InternVL3-1B": (nested("internvl_chat", "llm_config", heads("qwen2", 14, 2)), 2),
    "Qwen3.5-27B": (nested("qwen3_5", "text_config", heads("qwen3_5_text", 24, 4)), 4),
    "Qwen3.5-35B-A3B": (nested("qwen3_5_moe", "text_config", heads("qwen3_5_moe_text", 16, 2)), 2),
    "Qwen3-Next-80B-A3B": (heads("qwen3_next", 16, 2), 2),
    "Step-3.5-Flash": (heads("step3p5", 64, num_attention_groups=8), 8),
    "Gemma3-1B": (heads("gemma3_text", 4, 1), 1),
    "gpt-oss-20b": (heads("gpt_oss", 64, 8, num_hidden_layers=24), 8),
    "gpt-oss-120b": (heads("gpt_oss", 64, 8, num_hidden_layers=36), 8),
    "DeepSeek-V3": (heads("deepseek_v3", 128, 128), 1),
    "Falcon-7B": (
        heads("falcon", 71, num_kv_heads=71, new_decoder_architecture=False, **FALCON),
        1,
    ),
    "Falcon-40B": (
        heads("falcon", 128, num_kv_heads=8, new_decoder_architecture=True, **FALCON),
        8,
    ),
    "Falcon-40B (legacy)": (
        {"model_type": "RefinedWeb", "n_head": 128, "n_head_kv": 8, "hidden_size": 8192},
        8,
    ),
    "ChatGLM": (heads("chatglm", 32, multi_query_attention=True, multi_query_group_num=2), 2),
    "GPT-2": ({"model_type": "gpt2", "n_head": 12}, 12),
    "GPTBigCode": ({"model_type": "gpt_bigcode", "n_head": 16, "multi_query": True}, 1),
    "DBRX": ({"model_type": "dbrx", "n_heads": 48, "attn_config": {"kv_n_heads": 8}}, 8),
    "MPT-7B": ({"model_type": "mpt", "n_heads": 32}, 32),
    "SmolLM2-135M": (heads("llama", 9, 3, hidden_size=576), 3),
}
# These come with a config class of their own, which keeps the keys as they are.
REMOTE_CLASS = """
from transformers import PretrainedConfig, Qwen2Config

class Config(PretrainedConfig):
    attribute_map = {"num_attention_heads": "n_head"} if %r == "RefinedWeb" else {}
    model_type = %r

    def __init__(self, llm_config=None, **keys):
        if llm_config:
            self.llm_config = Qwen2Config(**llm_config)
        super().__init__(**keys)
"""


def architecture(config, folder):
    """As `ModelConfig` reads it, without needing the model's class in this release."""
    if (kind := config["model_type"]) in ("internvl_chat", "RefinedWeb"):
        (folder / f"{kind}.py").write_text(REMOTE_CLASS % (kind, kind))
        config = {**config, "auto_map": {"AutoConfig": f"{kind}.Config"}}
    (folder / "config.json").write_text(json.dumps({**config, "architectures": ["Any"]}))
    loaded = get_config(folder, trust_remote_code=True)
    model = object.__new__(ModelConfig)
    vars(model).update(hf_config=loaded, hf_text_config=get_hf_text_config(loaded))
    return model.get_model_arch_config()


def spec(held, kind=AttentionSpec):
    return kind(block_size=16, num_kv_heads=held, head_size=64, dtype=torch.bfloat16)


@pytest.mark.parametrize("name", MODELS)
def test_published_configs_give_the_true_count_at_every_size(name, tmp_path):
    config, total = MODELS[name]
    read = architecture(config, tmp_path)
    kind = MLAAttentionSpec if name == "DeepSeek-V3" else AttentionSpec
    sizes = [n for n in (1, 2, 3, 4, 8, 12, 16) if total % n == 0 or n % total == 0]
    found = [total_kv_heads(name, spec(max(1, total // n), kind), read, n) for n in sizes]
    assert found == [total] * len(sizes)


@pytest.mark.parametrize("misread", [0, None, 32])
def test_a_count_that_cannot_be_found_stops_start_up(misread):
    with pytest.raises(PluginError, match="cannot tell how many KV heads layer 3 has"):
        total_kv_heads("layer 3", spec(1), SimpleNamespace(total_num_kv_heads=misread), 4)


def test_a_drafter_keeps_its_own_count_and_the_gate_forced_the_wrong_way_fails(monkeypatch):
    plans, create = [], PluginModelRunner.create_cache
    monkeypatch.setattr(
        PluginModelRunner, "create_cache", lambda own, plan: plans.append(plan) or create(own, plan)
    )
    drafter = {"method": "draft_model", "model": tiny_model("llama")}
    with speculating_engine(tiny_model("llama", num_key_value_heads=4), drafter):
        groups = plans[0].kv_cache_groups

    def counts():
        specs = [item for group in groups for item in read_group(group).specs.items()]
        return sorted((name.startswith("draft_model"), one.num_kv_heads) for name, one in specs)

    assert counts() == [(False, 4), (False, 4), (True, 2), (True, 2)]
    gate = "connector_head_counts"
    wrong_way = forced(gate, not patch_is_active(gate))
    with wrong_way, pytest.raises(AttributeError, match=r"KVCacheGroup\w*' object has no"):
        counts()
