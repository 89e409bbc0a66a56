import ast
import gc
import re
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import vllm
import zmq
from packaging.version import Version
from vllm.exceptions import VLLMValidationError
from vllm.utils import math_utils
from vllm.v1 import kv_cache_interface

from backend_plugin.compat.gates import GATES
from backend_plugin.compat.patching import (
    PatchRegistry,
    Status,
    declared_patches,
    gate_is_open,
    patch_is_active,
    rebind,
    rebound,
)
from backend_plugin.compat.versions import INSTALLED
from backend_plugin.core.errors import PluginError
from backend_plugin.core.gates import symbol_exists, symbol_missing
from backend_plugin.core.patch import EntryReplacement, Patch, Replacement
from tests.support.dependencies import source_files
from tests.support.drafters import tiny_step
from tests.support.engine import generate, greedy, runner_of
from tests.support.hub import SMOLLM, downloaded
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


def test_a_missing_entry_stops_start_up(registry):
    entry = EntryReplacement("vllm.envs:environment_variables", "GONE", lambda value: value)
    with pytest.raises(PluginError, match="has no entry 'GONE'"):
        registry.apply([replace(PATCH, entries=(entry,))])
    assert math_utils.cdiv(4, 2) == 2


def test_a_late_target_is_restored_even_after_an_error():
    class Loader:
        def load_weights(self):
            return "vLLM's"

    def fail_while_rebound(owner):
        with rebound("checked_weight_loading", owner, load_weights=lambda: "ours"):
            raise OSError(owner.load_weights())

    for owner in (Loader(), SimpleNamespace(load_weights=lambda: "vLLM's")):
        before = dict(vars(owner))
        with pytest.raises(OSError, match="ours"):
            fail_while_rebound(owner)
        assert vars(owner) == before


def test_a_late_target_must_be_declared_and_must_exist():
    with pytest.raises(ValueError, match="does not declare cdiv"):
        rebind("checked_weight_loading", math_utils, cdiv=None)
    with pytest.raises(PluginError, match="vLLM has no load_weights"):
        rebind("checked_weight_loading", math_utils, load_weights=None)


each_patch = pytest.mark.parametrize(
    "patch", [*declared_patches(), *GATES], ids=lambda patch: patch.name
)


@pytest.mark.parametrize("patch", declared_patches(), ids=lambda patch: patch.name)
def test_a_patch_rebinds_something_and_has_an_exit_plan(patch):
    assert patch.targets, "It changes nothing, so declare it in compat/gates.py."
    assert len(patch.remove_when.split()) >= 5, "Say in remove_when when the patch can go."


def direct_changes_to_vllm(source):
    """The lines that assign to, delete from or empty something that is imported from vLLM."""
    nodes = list(ast.walk(ast.parse(source)))
    imported = {"vllm"} | {
        alias.asname or alias.name
        for node in nodes
        if isinstance(node, ast.ImportFrom) and (node.module or "").partition(".")[0] == "vllm"
        for alias in node.names
    }
    for node in nodes:
        match node:
            case ast.Attribute(changed, ctx=ast.Store() | ast.Del()):
                pass
            case ast.Subscript(changed, ctx=ast.Store() | ast.Del()):
                pass
            case ast.Call(ast.Attribute(changed, "clear" | "pop" | "update" | "append")):
                pass
            case ast.Call(ast.Name("setattr" | "delattr"), [changed, *_]):
                pass
            case _:
                continue
        while isinstance(changed, ast.Attribute | ast.Subscript):
            changed = changed.value
        if isinstance(changed, ast.Name) and changed.id in imported:
            yield node.lineno


def test_only_the_registry_changes_vllms_modules_and_classes():
    sample = (
        "from vllm.a import b\nb.c, d = 1, 2\ndel b.c[0]\nb.c.clear()\nsetattr(b, e, 1)\nd.b = b.c"
    )
    assert sorted(direct_changes_to_vllm(sample)) == [2, 3, 4, 5]
    found = {str(path): list(direct_changes_to_vllm(path.read_text())) for path in source_files()}
    assert found
    assert {path: lines for path, lines in found.items() if lines} == {}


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
    if isinstance(patch, Patch) and patch.obsolete_when is not None:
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


def test_llama_is_native_and_needs_its_patch_wherever_that_applies():
    from vllm import ModelRegistry

    def module():
        return ModelRegistry.models["LlamaForCausalLM"].module_name.rpartition(".")[2]

    expected = "transformers" if patch_is_active("native_llama") else "llama"
    with forced("native_llama", False):
        assert module() == expected
    assert module() == "llama"


def test_a_collected_queue_closes_its_sockets_first_and_needs_its_patch_wherever_that_applies():
    from vllm.distributed.device_communicators.shm_broadcast import MessageQueue

    def open_sockets_when_the_context_ends():
        queue = MessageQueue(n_reader=1, n_local_reader=1, max_chunk_bytes=1024)
        queue.shutdown()
        context = id(queue.local_socket.context)
        sockets, seen = {id(queue.local_socket)}, []
        close = zmq.Socket.close

        def note_close(socket, *args, **kwargs):
            sockets.discard(id(socket))
            close(socket, *args, **kwargs)

        def note_end(ending):  # the real method would block while a socket is open
            if id(ending) == context:
                seen.append(len(sockets))

        cycle = [queue]
        cycle.append(cycle)
        with (
            mock.patch.object(zmq.Socket, "close", note_close),
            mock.patch.object(zmq.Context, "term", note_end),
        ):
            del queue, cycle
            gc.collect()
        return seen[0]

    name = "queue_sockets_close_first"
    expected = 1 if patch_is_active(name) else 0
    with forced(name, False):
        assert open_sockets_when_the_context_ends() == expected
    assert open_sockets_when_the_context_ends() == 0


def test_another_plugins_llama_stays():
    from vllm import ModelRegistry

    with forced("native_llama", False), mock.patch.dict(ModelRegistry.models):
        ModelRegistry.register_model("LlamaForCausalLM", "other.plugin:Llama")
        with forced("native_llama", True):
            assert ModelRegistry.models["LlamaForCausalLM"].module_name == "other.plugin"


def test_rays_actors_are_ours_only_with_their_patch():
    """Ray is not started here. tests/e2e/test_parallel_hosts.py runs these actors."""
    from vllm.v1.executor import ray_executor_v2 as module

    from backend_plugin.host.parallel.ray_executor import CpuRayWorker, PluginRayExecutor

    original, seen = module.RayWorkerProc, []
    executor = PluginRayExecutor.__new__(PluginRayExecutor)

    def note_the_actors_class(self):
        seen.append(module.RayWorkerProc)

    with mock.patch.object(module.RayExecutorV2, "_init_executor", note_the_actors_class):
        executor._init_executor()
        with forced("ray_cpu_workers", False):
            executor._init_executor()
    assert seen == [CpuRayWorker, original]


@pytest.mark.slow
def test_weights_that_do_not_fit_are_noticed_only_with_their_patch():
    refusal = PluginError("The weights do not fit.")
    check = "backend_plugin.host.model.loading.require_room_for_weights"
    with mock.patch(check, side_effect=refusal):
        with pytest.raises(PluginError, match="do not fit"), small_engine(tiny_model("llama")):
            pass
        with forced("checked_weight_loading", False), small_engine(tiny_model("llama")) as llm:
            assert generate(llm, [[5]])[0].finished


@pytest.mark.slow
@pytest.mark.parametrize("patched", [True, False])
def test_decoder_layers_are_wrapped_only_with_their_patch(patched):
    from backend_plugin.host.cache.layers import cache_layers
    from backend_plugin.host.model.decoder_layers import DecoderLayers

    with forced("compilable_decoder_layers", patched), small_engine(tiny_model("llama")) as llm:
        runner = runner_of(llm)
        layers = DecoderLayers(runner.models, cache_layers(runner.config))
        layers.after_each = mock.Mock()
        generate(llm, [[5, 6, 7]], greedy(1))
    assert layers.after_each.call_count == (2 if patched else 0)


def test_a_saved_olmo_hybrid_needs_its_patch(monkeypatch):
    model = tiny_model("olmo-hybrid")
    with small_engine(model):
        pass
    from backend_plugin.host.layers import olmo_hybrid as ours

    monkeypatch.setattr(ours.OlmoHybridModel, "load_weights", ours.original_load_weights)
    with forced("olmo_hybrid_saved_weights", False):
        ours.accept_saved_weights()
    with pytest.raises(ValueError, match="attention_layer_norm"), small_engine(model):
        pass


def test_sparse_attention_needs_its_patch(monkeypatch):
    from backend_plugin.host.layers import indexer as ours

    monkeypatch.setattr(ours.deepseek_v2, "Indexer", ours.original_indexer)
    with (
        forced("portable_indexer", False),
        pytest.raises(PluginError, match="DeepseekV32IndexerCache layers"),
        small_engine(tiny_model("deepseek-v32")),
    ):
        pass


def test_kimi_linear_needs_its_patch():
    model = tiny_model("kimi-linear")
    with (
        forced("portable_kimi_linear", False),
        pytest.raises(PluginError, match="call GPU kernels of their own"),
        small_engine(model),
    ):
        pass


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
    needed = gate_is_open(name)
    outcome = pytest.raises(IndexError, match="list index") if needed else nullcontext()
    with forced(name, False), outcome, speculating_engine(step.folder, step.speculation) as llm:
        assert llm.llm_engine.model_config.hf_config.mtp_layer_types


@pytest.mark.parametrize("token", [512, -3])
def test_a_token_beyond_the_embedding_fails_only_its_request(token):
    name = "prompt_tokens_in_vocabulary"
    larger_tokenizer = {"tokenizer": downloaded(SMOLLM), "skip_tokenizer_init": False}
    with small_engine(tiny_model("llama"), **larger_tokenizer) as llm:
        with pytest.raises(VLLMValidationError, match="vocabulary"):
            generate(llm, [[5, token]])
        assert generate(llm, [[5, 511]])[0].finished
        if patch_is_active(name) and token > 0:
            with forced(name, False), pytest.raises(IndexError, match="out of range"):
                generate(llm, [[5, token]])
