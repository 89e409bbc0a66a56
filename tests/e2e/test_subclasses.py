"""A device's worker or model runner may replace a method wholly, without calling `super()`."""

import pytest
import torch
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment

from backend_plugin.core.errors import PluginError
from backend_plugin.host.current import current_device
from backend_plugin.host.model_runner import PluginModelRunner
from backend_plugin.host.step.participant import Participant
from backend_plugin.host.worker import PluginWorker
from tests.support.engine import assert_same, engine, generate, greedy, runner_of
from tests.support.scenarios import PROMPTS, small_engine, speculating_engine
from tests.support.tiny_models import tiny_model
from tests.support.vision import NAN_PIXELS, QWEN_IMAGE, disc, tiny_qwen_vl


def call_the_model_directly(runner, batch, plan):
    token_ids, positions = torch.from_numpy(plan.token_ids), torch.from_numpy(plan.positions)
    embeddings = None
    if runner.media:
        positions = runner.media.positions(batch, plan)
        embeddings = runner.media.embed(batch, plan, token_ids) if runner.media.embeds else None
    received = runner.stage.receive()
    inputs = {"input_ids": token_ids, "positions": positions, "inputs_embeds": embeddings}
    inputs["intermediate_tensors"] = received
    out = runner.calls.run(runner.cache, plan, inputs, replayable=False)
    return runner.stage.finish(received, out)


def test_its_own_run_model_serves_images_and_fails_a_bad_one(monkeypatch):
    good = {"prompt": f"See {QWEN_IMAGE} and", "multi_modal_data": {"image": disc("red")}}
    bad = {**good, "mm_processor_kwargs": NAN_PIXELS}
    with engine(tiny_qwen_vl(), mm_device_do_normalize=False) as llm:
        expected = llm.generate([good], greedy(6), use_tqdm=False)
        assert llm.reset_prefix_cache()
        monkeypatch.setattr(PluginModelRunner, "run_model", call_the_model_directly)
        served, failed = llm.generate([good, bad], greedy(6), use_tqdm=False)
    assert_same([served], expected, tolerance=0)
    assert failed.outputs[0].finish_reason == "error"


def test_its_own_run_model_cannot_drop_a_side_input_unnoticed(monkeypatch):
    class Adapter(Participant):
        def before_pass(self, inputs):
            inputs.side_inputs["adapter"] = 1

    monkeypatch.setattr(PluginModelRunner, "run_model", call_the_model_directly)
    with small_engine(tiny_model("llama")) as llm:
        runner_of(llm).participants.append(Adapter())
        with pytest.raises(PluginError, match="did not get its input adapter"):
            generate(llm, PROMPTS[1:2])


def test_its_own_init_device_serves_with_a_drafter(monkeypatch):
    def init_device(worker):
        current_device().start(1)
        worker.device = current_device().torch_device
        init_distributed_environment(1, 0, worker.distributed_init_method, 0, "gloo")
        ensure_model_parallel_initialized(1, 1)

    with small_engine(tiny_model("llama")) as llm:
        expected = generate(llm, PROMPTS[1:2])
    monkeypatch.setattr(PluginWorker, "init_device", init_device)
    drafter = {"method": "draft_model", "model": tiny_model("llama", seed=1)}
    with speculating_engine(tiny_model("llama"), drafter) as llm:
        assert_same(generate(llm, PROMPTS[1:2]), expected, tolerance=0)
