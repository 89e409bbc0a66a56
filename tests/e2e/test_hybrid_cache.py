"""How recurrent states, sliding windows and latents use the cache."""

import math
from dataclasses import replace

import pytest
import torch

from backend_plugin.devices.reference.ops import ReferenceOps
from backend_plugin.host import worker
from backend_plugin.host.current import current_device
from tests.support.engine import assert_same, generate, greedy, runner_of, scheduler_of
from tests.support.scenarios import PROMPTS, press, small_engine
from tests.support.tiny_models import tiny_model
from tests.support.truth import assert_matches_transformers

pytestmark = pytest.mark.version_sensitive


@pytest.fixture
def storage(monkeypatch):
    """Chooses the layout, as a device's capability does."""

    def choose(separate):
        device = current_device()
        capabilities = replace(device.capabilities, separate_state_storage=separate)
        monkeypatch.setattr(device, "capabilities", capabilities)

    return choose


def recurrent_layers(llm):
    return [layer for layer in runner_of(llm).model.modules() if hasattr(layer, "mamba_type")]


@pytest.mark.parametrize("separate", [False, True])
@pytest.mark.parametrize("name", ["qwen3.5", "granite-hybrid"])
def test_a_layout_keeps_its_budget_and_never_reads_old_contents(
    monkeypatch, storage, name, separate
):
    storage(separate)
    told, choose = [], worker.choose_cache_bytes
    monkeypatch.setattr(worker, "choose_cache_bytes", lambda *a: told.append(choose(*a)) or told[0])
    with small_engine(tiny_model(name)) as llm:
        tensors = runner_of(llm).cache.tensors
        storages = {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in tensors}
        assert 0.5 * told[0] < sum(storages.values()) <= told[0]
        conv, recurrent = (
            x.untyped_storage().data_ptr() for x in recurrent_layers(llm)[0].kv_cache
        )
        assert (conv != recurrent) == separate

        # Not even the zeroing that the scheduler asks for is relied on.
        monkeypatch.setattr(runner_of(llm).cache, "prepare_blocks", lambda step: None)
        with torch.inference_mode():
            for tensor in tensors:
                tensor.fill_(math.nan)
        assert_matches_transformers(tiny_model(name), press(llm, greedy(12)))


def test_only_separate_storage_compiles(monkeypatch, storage):
    """The CPU device stands in for one that compiles."""
    monkeypatch.setattr(current_device(), "ops", ReferenceOps(torch.device("cpu")))
    monkeypatch.setattr(current_device(), "wrap_model", lambda model: model)
    settings = {"dtype": "bfloat16", "enable_prefix_caching": False}

    def run(compiled):
        with small_engine(tiny_model("qwen3.5"), **settings) as llm:
            layer = recurrent_layers(llm)[0]
            assert [state.dtype for state in layer.kv_cache] == [torch.bfloat16, torch.float32]
            if compiled:
                torch.compiler.reset()
                layer.advance = torch.compile(layer.advance, backend="aot_eager", fullgraph=True)
            return generate(llm, [[11, 12]], greedy(3))

    eager = run(compiled=False)
    with pytest.raises(Exception, match="different dtypes"):
        run(compiled=True)
    storage(separate=True)
    assert_same(run(compiled=True), eager)


@pytest.mark.parametrize("name", ["mistral", "granite-hybrid"])
def test_windows_and_states_do_not_grow_with_the_context(name):
    with small_engine(tiny_model(name), max_model_len=1024) as llm:
        core, held = llm.llm_engine, []
        manager = scheduler_of(llm).kv_cache_manager
        core.add_request("long", {"prompt_token_ids": PROMPTS[0] * 6}, greedy(40))
        while core.has_unfinished_requests():
            core.step()
            for request in scheduler_of(llm).running:
                groups = manager.get_block_ids(request.request_id)
                held.append(sorted(sum(map(bool, blocks)) for blocks in groups))
    # Granite's one attention layer does grow, and sorts last.
    bounded = held[-1] if name == "mistral" else held[-1][:-1]
    assert bounded
    assert max(bounded) <= 3


def test_latent_attention_caches_only_the_latent():
    with small_engine(tiny_model("deepseek-v3")) as llm:
        assert {tuple(x.shape[1:]) for x in runner_of(llm).cache.tensors} == {(1, 16, 32 + 8)}
