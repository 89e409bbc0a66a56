"""Layers with any number of cache parts, through vLLM's real planner, in both storage modes."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import get_forward_context
from vllm.v1.attention.backends.registry import MambaAttentionBackendEnum
from vllm.v1.attention.backends.utils import resolve_kv_cache_layout
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.engine import core as engine_core

from backend_plugin.compat.versions import VLLM, is_open
from backend_plugin.core.errors import PluginError
from backend_plugin.core.plan import GroupLayout, Phase
from backend_plugin.host.cache.kv_cache import KVCache
from backend_plugin.host.cache.parts import Part, view_parts
from backend_plugin.host.cache.planner import CacheCosts, cache_costs, describe_layers
from backend_plugin.host.cache.trial import TrialCache
from backend_plugin.host.current import current_device
from backend_plugin.host.layers.recurrent import RecurrentLayer
from backend_plugin.runner.batch import Span, plan_spans
from tests.support.engine import inspect_in_process
from tests.support.group_lengths import with_longer_sequences
from tests.support.tiny_models import tiny_model

BUDGET = 2**16
# In the order given, and at these sizes, neither the parts nor the pages would be aligned.
ODD = Part("odd", (3, 5), torch.bfloat16)
FLAGS = Part("flags", (7,), torch.int8)
WIDE = Part("wide", (2, 3), torch.float32)
DECLARATIONS = {"one": (ODD,), "three": (FLAGS, ODD, WIDE), "two alike": (ODD, WIDE, ODD)}


class Layer(RecurrentLayer, torch.nn.Module):
    mamba_type = MambaAttentionBackendEnum.MAMBA2

    def __init__(self, parts):
        super().__init__()
        self._declared = parts

    def cache_parts(self, spec):
        return self._declared

    # These two stand for what vLLM's own kernels would keep, which the declaration replaces.
    def get_state_shape(self):
        return (1,), (1,)

    def get_state_dtype(self):
        return torch.float16, torch.float16


@pytest.fixture(scope="module")
def config():
    arguments = EngineArgs(
        str(tiny_model("granite-hybrid")), skip_tokenizer_init=True, max_model_len=64
    )
    with inspect_in_process():
        return arguments.create_engine_config()


@pytest.fixture
def build(config, monkeypatch):
    """Makes a model of `count` layers with the given parts, on a device with that storage mode."""

    def build(parts, separate, count=2):
        device = current_device()
        capabilities = replace(device.capabilities, separate_state_storage=separate)
        monkeypatch.setattr(device, "capabilities", capabilities)
        layers = {f"model.layers.{index}.mixer": Layer(parts) for index in range(count)}
        monkeypatch.setattr(config.compilation_config, "static_forward_context", layers)
        with set_current_vllm_config(config):
            described = describe_layers(config)
            resolve_kv_cache_layout(config, [["LBHNC"]], list(described.values()))
            arguments = [config, [described], [BUDGET]]
            if is_open(VLLM.at_least("0.33")):
                arguments.append(engine_core.get_global_kv_cache_groups(config, [described]))
            (cache_config,) = engine_core.get_kv_cache_configs(*arguments)
        return KVCache(config, cache_config, device), list(layers.values()), cache_config.num_blocks

    return build


@pytest.mark.parametrize("separate", [False, True])
@pytest.mark.parametrize("name", DECLARATIONS)
def test_each_part_gets_an_aligned_tensor_of_its_own(build, name, separate):
    parts = DECLARATIONS[name]
    cache, layers, blocks = build(parts, separate)
    for layer in layers:
        assert isinstance(layer.kv_cache, tuple)
        found = [(x.shape, x.dtype) for x in layer.kv_cache]
        assert found == [((blocks, *part.shape), part.dtype) for part in parts]
    tensors = [x for layer in layers for x in layer.kv_cache]
    assert all(x[1].is_contiguous() and x[1].data_ptr() % x.itemsize == 0 for x in tensors)
    storages = {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in tensors}
    assert len(storages) == (len(tensors) if separate else 1)
    assert 0.9 * BUDGET < sum(storages.values()) <= BUDGET

    for number, tensor in enumerate(tensors):
        for block in range(4):
            tensor[block] = 10 * number + block
    step = SimpleNamespace(
        scheduled_new_reqs=[],
        scheduled_cached_reqs=SimpleNamespace(new_block_ids=[]),
        new_block_ids_to_zero=[1],
        kv_cache_block_copies=[SimpleNamespace(src_block_id=2, dst_block_id=3)],
    )
    cache.prepare_blocks(step)
    for number, tensor in enumerate(tensors):
        held = [tensor[block].unique().tolist() for block in range(4)]
        assert held == [[10 * number], [0], [10 * number + 2], [10 * number + 2]]


@pytest.mark.parametrize("name", DECLARATIONS)
def test_a_trial_cache_binds_the_same_form(config, build, name):
    _, layers, _ = build(DECLARATIONS[name], separate=True)
    TrialCache(config, current_device(), lengths=[5])
    found = [(x.shape, x.dtype) for x in layers[0].kv_cache]
    assert found == [((2, *part.shape), part.dtype) for part in DECLARATIONS[name]]


@pytest.mark.parametrize("separate", [False, True])
def test_a_model_without_cache_layers_gets_an_empty_cache(config, build, separate):
    cache, _, _ = build((), separate, count=0)
    assert (cache.tensors, cache.group_count, cache.groups_of([])) == ([], 0, {})
    assert cache_costs(config, {}) == CacheCosts(block=0, longest_request=0)
    assert TrialCache(config, current_device(), lengths=[5]).block_ids == [[]]

    scheduled = SchedulerOutput.make_empty()
    scheduled.scheduled_new_reqs = [SimpleNamespace(block_ids=())]
    cache.prepare_blocks(scheduled)
    step = plan_spans([Span([7, 8], 0, Phase.PREFILL, ())], cache.groups_of([]))
    with cache.forward_context(step, cache.plan_groups(step)):
        assert get_forward_context().attn_metadata == {}


def test_parts_that_exceed_their_page_are_refused():
    with pytest.raises(PluginError, match=r"\(odd, wide\) take 54 bytes .* asks for 52"):
        view_parts(torch.zeros(4, 52, dtype=torch.int8), (ODD, WIDE))


def test_a_device_that_reads_only_the_steps_lengths_gets_the_groups(build, monkeypatch):
    cache, _, _ = build((ODD,), separate=False)
    monkeypatch.setattr(current_device().ops, "plan_attention", lambda step, group: step)
    step = plan_spans([Span([0, 0], 3, Phase.CHUNK, [[1]])], {0: GroupLayout(16)})
    (seen,) = cache.plan_groups(with_longer_sequences(step)).values()
    assert (seen.seq_lens.tolist(), seen.positions.tolist()) == ([5], [3, 4])
