"""A model that cannot run is refused in the same words by the engine and by `doctor`."""

import re

import pytest
from transformers import CONFIG_MAPPING, AutoConfig
from vllm import ModelRegistry

from backend_plugin.core.errors import UnsupportedError
from tests.support.engine import inspect_in_process
from tests.support.estimate import estimate_model
from tests.support.scenarios import small_engine
from tests.support.tiny_models import COMMON, tiny_model

OWN_KERNELS = "models that call GPU kernels of their own, such as {architecture}"
# By model type: the architecture, how its config differs from the common one, and the refusal.
REFUSED = {
    "beam": ("BeamForCausalLM", {}, OWN_KERNELS),
    "hrm_text": (
        "HrmTextForCausalLM",
        {"head_dim": 16, "num_key_value_heads": 4},
        "PrefillPrefixLMAttention layers, whose attention is not plainly causal",
    ),
    "llama4_text": (
        "Llama4ForCausalLM",
        {"head_dim": 16, "num_local_experts": 4, "num_experts_per_tok": 2},
        "experts with apply_router_weight_on_input and several experts for a token",
    ),
    "mamba2": (
        "Mamba2ForCausalLM",
        {"num_heads": 2, "n_groups": 1, "hidden_act": "relu"},
        "Mamba2 with relu",
    ),
    "mimo_v2_flash": ("MiMoV2FlashForCausalLM", {}, "a MiMo-V2 config without rope_theta"),
    "zaya": ("ZayaForCausalLM", {"head_dim": 16}, "ZayaCCA layers"),
}


@pytest.mark.parametrize("model_type", REFUSED)
def test_the_engine_and_doctor_name_the_cause(model_type, tmp_path):
    architecture, settings, subject = REFUSED[model_type]
    if model_type not in CONFIG_MAPPING or architecture not in ModelRegistry.get_supported_archs():
        pytest.skip(f"This release of vLLM or of transformers has no {architecture}.")
    settings = {**COMMON, "architectures": [architecture], **settings}
    AutoConfig.for_model(model_type, **settings).save_pretrained(tmp_path)
    message = re.escape(f"does not support {subject.format(architecture=architecture)}")
    with (
        pytest.raises(UnsupportedError, match=message),
        small_engine(str(tmp_path), load_format="dummy"),
    ):
        pass
    with inspect_in_process(), pytest.raises(UnsupportedError, match=message):
        estimate_model(str(tmp_path), "float32", 256)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"block_size": 48}, "chunks of 32 tokens with blocks of 48"),
        (
            {"kv_transfer_config": {"kv_connector": "MooncakeConnector", "kv_role": "kv_both"}},
            "KV transfer from a hybrid cache with chunked local attention",
        ),
    ],
)
def test_the_limits_of_chunked_attention(settings, message):
    with (
        pytest.raises(UnsupportedError, match=message),
        small_engine(tiny_model("llama4"), **settings),
    ):
        pass
