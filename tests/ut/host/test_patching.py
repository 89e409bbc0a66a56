import re
from contextlib import nullcontext
from dataclasses import replace
from unittest import mock

import pytest
import torch
import vllm
from packaging.version import Version
from vllm.exceptions import VLLMValidationError
from vllm.utils import math_utils
from vllm.v1 import kv_cache_interface

from backend_plugin.compat.patching import PatchRegistry, Status, declared_patches, patch_is_active
from backend_plugin.compat.versions import INSTALLED
from backend_plugin.core.errors import PluginError
from backend_plugin.core.gates import symbol_exists, symbol_missing
from backend_plugin.core.patch import Patch, Replacement
from tests.support.drafters import tiny_step
from tests.support.engine import SMOLLM, generate
from tests.support.patches import forced
from tests.support.scenarios import small_engine, speculating_engine
from tests.support.tiny_models import tiny_model
from tests.support.tools import ROOT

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


each_patch = pytest.mark.parametrize("patch", declared_patches(), ids=lambda patch: patch.name)


def documented_to_apply(name):
    """Whether the table in docs/new-vllm.md lists the installed release for this patch."""
    row = re.search(rf"^\| `{name}` \| (.+?) \|", (ROOT / "docs/new-vllm.md").read_text(), re.M)
    assert row, f"docs/new-vllm.md has no row for {name}"
    installed = Version(vllm.__version__).release[:2]
    listed = [Version(release).release for release in re.findall(r"\d+\.\d+", row[1])]
    match row[1].split()[0]:
        case "All":
            return True
        case "From":
            return installed >= listed[0]
        case "Before":
            return installed < listed[0]
        case "With":  # a vendor's stack, which this environment lacks
            return False
    assert listed, f"{row[1]!r} names no release"
    return installed in listed


@each_patch
def test_a_patch_applies_on_exactly_the_releases_that_the_docs_give(patch):
    assert patch_is_active(patch.name) == documented_to_apply(patch.name)
    if patch.obsolete_when is not None:
        assert not (patch.obsolete_when.is_open(INSTALLED) and patch_is_active(patch.name))


@each_patch
def test_a_patch_has_a_test_that_forces_its_gate(patch):
    """Only such a test shows that the patch is needed, and that it does its job."""
    texts = (path.read_text() for path in ROOT.glob("tests/**/test_*.py"))
    assert any(f'"{patch.name}"' in text and "forced(" in text for text in texts)


def test_the_vocabulary_mask_is_compiled_only_without_its_patch():
    from torch._dynamo.utils import counters
    from vllm.model_executor.layers import vocab_parallel_embedding as module

    def mask_and_count_frames():
        torch.compiler.reset()
        counters.clear()
        ids, outside = module.get_masked_input_and_mask(torch.tensor([3, 9]), 8, 16, 0, 16, 16)
        assert (ids.tolist(), outside.tolist()) == ([0, 1], [True, False])
        return counters["frames"]["total"]

    assert mask_and_count_frames() == 0
    with forced("plain_vocabulary_mask", False):
        assert mask_and_count_frames() > 0


def test_ungated_experts_need_their_patch():
    with (
        forced("ungated_experts", False),
        pytest.raises(PluginError, match=r"could not build NemotronH.*is_act_and_mul"),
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
    outcome = pytest.raises(IndexError, match="list index") if needed else nullcontext()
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
            with forced(name, False), pytest.raises(IndexError, match="out of range"):
                generate(llm, [[5, token]])
