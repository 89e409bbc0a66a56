"""What a new task, participant or KV connector can rely on, shown in a real engine."""

import pytest
import torch
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1
from vllm.forward_context import get_forward_context

from backend_plugin.host.connector.participant import KVTransfer
from backend_plugin.host.model_runner import PluginModelRunner
from backend_plugin.host.step.outputs import runner_output
from backend_plugin.host.step.participant import Participant
from backend_plugin.host.worker import PluginWorker
from backend_plugin.runner.request import Request
from backend_plugin.runner.sampling.settings import SamplingSettings
from backend_plugin.runner.step import StepResult
from tests.support.engine import assert_same, engine, generate, greedy, runner_of, scheduler_of
from tests.support.replay import StaleReplayError
from tests.support.scenarios import PROMPTS, small_engine
from tests.support.tiny_models import tiny_model

pytestmark = pytest.mark.version_sensitive


class Switch(Participant):
    """In two passes of three, a layer takes another branch, with changing data."""

    def __init__(self, runner, declared):
        self.passes, self.on, self.declared = 0, False, declared
        runner.participants.append(self)
        runner.model.model.layers[0].mlp.register_forward_hook(self.adapt)

    def before_pass(self, inputs):
        self.passes += 1
        self.on = self.passes % 3 > 0
        inputs.side_inputs["scale"] = torch.tensor(1.0 + self.passes % 7)
        if self.declared:
            inputs.side_inputs["on"] = self.on

    def adapt(self, layer, arguments, out):
        side_inputs = get_forward_context().additional_kwargs
        return out * side_inputs["scale"] if side_inputs.get("on", self.on) else out


def test_a_declared_flag_and_tensor_reach_a_replay():
    with small_engine(tiny_model("llama"), additional_config={"replay": False}) as llm:
        plain = generate(llm, PROMPTS[1:2], greedy(40))
        Switch(runner_of(llm), declared=True)
        expected = generate(llm, PROMPTS[1:2], greedy(40))
        assert expected[0].outputs[0].cumulative_logprob != plain[0].outputs[0].cumulative_logprob
    with small_engine(tiny_model("llama")) as llm:
        Switch(runner_of(llm), declared=True)
        assert_same(generate(llm, PROMPTS[1:2], greedy(40)), expected, tolerance=0)
        assert len(runner_of(llm).calls.replayer.programs) == 2
        assert runner_of(llm).calls.checked > 25


def test_the_check_finds_a_flag_that_is_not_declared():
    with small_engine(tiny_model("llama")) as llm:
        Switch(runner_of(llm), declared=False)
        with pytest.raises(StaleReplayError, match="output differs"):
            generate(llm, PROMPTS[1:2], greedy(40))


class Counting:
    """Answers in one call, and with no logits: each token is its own position."""

    names, waits_for_grammar, needs_cache = ("generate",), False, True

    def start(self, cache):
        pass

    def finish_trial(self, forward):
        assert forward.hidden.isfinite().all()

    def admit(self, new):
        tokens, blocks = list(new.prompt_token_ids), [list(group) for group in new.block_ids]
        return Request(new.req_id, tokens, len(tokens), SamplingSettings(), blocks)

    def finish(self, step, grammar):
        assert len(step.forward.hidden) == step.scheduled.total_num_scheduled_tokens
        tokens = [[work.end] if work.samples else [] for work in step.forward.batch]
        for work, own in zip(step.forward.batch, tokens, strict=True):
            work.request.token_ids += own
        return runner_output(step.forward.batch, StepResult(tokens))


def test_a_task_may_answer_without_a_second_call(monkeypatch):
    monkeypatch.setattr(PluginModelRunner, "create_task", lambda _: Counting())
    monkeypatch.setattr(PluginWorker, "sample_tokens", lambda *_: pytest.fail("a second call"))
    with small_engine(tiny_model("llama")) as llm:
        outputs = generate(llm, PROMPTS[:2], greedy(3, logprobs=None))
    assert [list(out.outputs[0].token_ids) for out in outputs] == [[150, 151, 152], [5, 6, 7]]


class RecordingConnector(KVConnectorBase_V1):
    """Has the workers' half of vLLM's API, and notes each call."""

    def register_kv_caches(self, kv_caches):
        self.layers, self.calls = [*kv_caches], []

    def handle_preemptions(self, kv_connector_metadata):
        self.calls.append("preempt")

    def start_load_kv(self, forward_context, **kwargs):
        self.calls.append("load")

    def wait_for_layer_load(self, layer_name):
        self.calls.append(("wait", layer_name))

    def save_kv_layer(self, layer_name, kv_layer, attn_metadata, **kwargs):
        self.calls.append(("save", layer_name))

    def wait_for_save(self):
        self.calls.append("saved")

    def register_models(self, models):
        pass

    def drop_requests(self, request_ids):
        self.calls.append(("drop", len(request_ids)))

    get_num_new_matched_tokens = update_state_after_alloc = build_connector_meta = None


def attach_connector(llm):
    """Past the check of --kv-transfer-config, which takes our own connector only."""
    runner = runner_of(llm)
    runner.config.kv_transfer_config = KVTransferConfig(
        kv_connector="RecordingConnector", kv_connector_module_path=__name__, kv_role="kv_both"
    )
    runner.config.scheduler_config.disable_hybrid_kv_cache_manager = True
    transfer = KVTransfer(runner.config, scheduler_of(llm).kv_cache_config, runner.models)
    runner.participants.append(transfer)
    return transfer.connector


@pytest.mark.parametrize("family", ["qwen3-next", "deepseek-v3"])
def test_a_connector_hears_of_every_layer_once_in_each_step(family):
    # `small_engine` would call the model after each replay, and the layers would then report.
    with engine(tiny_model(family), skip_tokenizer_init=True) as llm:
        connector = attach_connector(llm)
        runner_of(llm).run_trial_token()
        assert connector.calls == []
        marker = runner_of(llm).model.model.norm
        hook = marker.register_forward_hook(lambda *_: connector.calls.append("pass ended"))
        generate(llm, PROMPTS[1:2], greedy(1))
        hook.remove()
        waits = [("wait", name) for name in connector.layers]
        saves = [("save", name) for name in connector.layers]
        assert len(saves) > 1
        assert connector.calls == ["preempt", "load", *waits, *saves, "pass ended", "saved"]

        connector.calls.clear()
        generate(llm, PROMPTS[1:2], greedy(10))
        assert runner_of(llm).calls.replayer.programs
        assert connector.calls == ["preempt", "load", *waits, *saves, "saved"] * 10


class FailingTheShortPrompt(Participant):
    def before_pass(self, inputs):
        for work in inputs.batch:
            if work.request.prompt_len == len(PROMPTS[1]):
                inputs.failures[work.request.id] = "It is unlucky."


def test_a_failed_request_ends_alone_and_the_connector_hears_before_any_layer_is_saved():
    with small_engine(tiny_model("llama")) as llm:
        runner_of(llm).participants.append(FailingTheShortPrompt())
        connector = attach_connector(llm)
        failed, survivor = generate(llm, [PROMPTS[1], PROMPTS[0]])
        assert_same([survivor], generate(llm, PROMPTS[:1]), tolerance=0)
    (completion,) = failed.outputs
    assert (completion.finish_reason, completion.stop_reason) == ("error", "It is unlucky.")
    assert connector.calls.index(("drop", 1)) < connector.calls.index(("save", connector.layers[0]))
