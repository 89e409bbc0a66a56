from contextlib import nullcontext
from dataclasses import replace
from unittest import mock

import pytest
from vllm.exceptions import VLLMValidationError
from vllm.utils import math_utils
from vllm.v1 import kv_cache_interface

from backend_plugin.core.errors import PluginError
from backend_plugin.core.gates import symbol_exists, symbol_missing
from backend_plugin.core.patch import Patch, Replacement
from backend_plugin.host.patching import PatchRegistry, Status, declared_patches, patch_is_active
from backend_plugin.host.versions import INSTALLED
from tests.support.drafters import tiny_step
from tests.support.engine import SMOLLM, generate
from tests.support.patches import forced
from tests.support.scenarios import small_engine, speculating_engine
from tests.support.tiny_models import tiny_model

PLUS_ONE = Replacement(
    "vllm.utils.math_utils:cdiv", ("a", "b"), lambda cdiv: lambda a, b: cdiv(a, b) + 1
)
PATCH = Patch("trial", "why", "link", symbol_exists("vllm"), replacements=(PLUS_ONE,))


@pytest.fixture
def registry():
    registry = PatchRegistry(INSTALLED)
    yield registry
    registry.revert()


def test_a_patch_reaches_imported_names_once_and_reverts(registry):
    original = math_utils.cdiv
    registry.apply([PATCH])
    registry.apply([PATCH])
    assert math_utils.cdiv(4, 2) == kv_cache_interface.cdiv(4, 2) == 3
    assert registry.outcomes["trial"].status is Status.APPLIED
    registry.revert()
    assert math_utils.cdiv is kv_cache_interface.cdiv is original


def test_a_method_can_be_patched(registry):
    from vllm import SamplingParams

    clone = Replacement("vllm:SamplingParams.clone", ("self",), lambda _: lambda self: self.n)
    registry.apply([replace(PATCH, replacements=(clone,))])
    assert SamplingParams(n=3).clone() == 3


def test_a_closed_gate_changes_nothing(registry):
    registry.apply([replace(PATCH, gate=symbol_missing("vllm"))])
    assert math_utils.cdiv(4, 2) == 2
    assert registry.outcomes["trial"].status is Status.NOT_NEEDED


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"target": "vllm.utils.math_utils:gone"}, "has no vllm.utils.math_utils:gone"),
        ({"parameters": ("a", "b", "c")}, r"takes \(a, b\), not \(a, b, c\)"),
    ],
)
def test_a_missing_or_changed_target_stops_start_up_and_applies_no_part(registry, change, message):
    with pytest.raises(PluginError, match=f"patch trial cannot be applied: .*{message}"):
        registry.apply([replace(PATCH, replacements=(PLUS_ONE, replace(PLUS_ONE, **change)))])
    assert math_utils.cdiv(4, 2) == 2
    assert registry.outcomes["trial"].status is Status.FAILED


@pytest.mark.parametrize("patch", declared_patches(), ids=lambda patch: patch.name)
def test_no_patch_applies_where_it_is_obsolete(patch):
    assert patch.upstream.startswith("https://")
    obsolete = patch.obsolete_when is not None and patch.obsolete_when.is_open(INSTALLED)
    assert not (obsolete and patch.gate.is_open(INSTALLED))


def test_ungated_experts_need_their_patch():
    with (
        forced("ungated_experts", False),
        pytest.raises(NotImplementedError, match="is_act_and_mul"),
        small_engine(tiny_model("nemotron-h")),
    ):
        pass


def test_the_targets_context_needs_its_patch_wherever_that_applies():
    name, model = "target_keeps_its_context", tiny_model("llama")
    if patch_is_active(name):
        short = {"method": "draft_model", "model": model, "max_model_len": 64}
        with speculating_engine(model, short) as llm:
            config = llm.llm_engine.vllm_config
        # One release lowers the length only where it would use its V2 runner, which needs Triton.
        with mock.patch.object(type(config), "use_v2_model_runner", True, create=True):
            config._limit_max_model_len_to_draft()
            assert config.model_config.max_model_len == 256
            with forced(name, False):
                config._limit_max_model_len_to_draft()
            assert config.model_config.max_model_len == 64
    else:
        with pytest.raises(PluginError, match="cannot be applied"), forced(name, True):
            pass


def test_step_modules_need_their_patch_exactly_where_it_applies():
    name, step = "step_mtp_layer_types", tiny_step()
    needed = patch_is_active(name)
    outcome = pytest.raises(IndexError) if needed else nullcontext()
    with forced(name, False), outcome, speculating_engine(step.folder, step.speculation) as llm:
        assert llm.llm_engine.model_config.hf_config.mtp_layer_types


@pytest.mark.parametrize("token", [512, -3])
def test_a_token_beyond_the_embedding_fails_only_its_request(token):
    name = "prompt_tokens_in_vocabulary"
    larger_tokenizer = {"tokenizer": SMOLLM, "skip_tokenizer_init": False}
    with small_engine(tiny_model("llama"), **larger_tokenizer) as llm:
        with pytest.raises(VLLMValidationError, match="vocabulary"):
            generate(llm, [[5, token]])
        assert generate(llm, [[5, 511]])[0].finished
        if patch_is_active(name) and token > 0:
            with forced(name, False), pytest.raises(IndexError):
                generate(llm, [[5, token]])
