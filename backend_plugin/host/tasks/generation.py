"""Text generation: samples each request's next tokens, and drafts further ones."""

import random
import time
from collections.abc import Callable
from itertools import compress, repeat
from typing import ClassVar

from torch import Tensor
from vllm.config import SpeculativeConfig, VllmConfig
from vllm.distributed import get_tp_group
from vllm.v1.core.sched.output import GrammarOutput, NewRequestData
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT, DraftTokenIds, ModelRunnerOutput

from backend_plugin.host.cache.kv_cache import KVCache
from backend_plugin.host.current import current_device
from backend_plugin.host.model.drafters import Drafter
from backend_plugin.host.parallel.pipeline import Stage
from backend_plugin.host.step.outputs import runner_output
from backend_plugin.host.step.requests import grammar_masks, prompt_token_ids
from backend_plugin.host.step.sampling_params import (
    masked_token_ids,
    sampling_settings,
    thinking_markers,
)
from backend_plugin.host.tasks.async_steps import LaterOutput
from backend_plugin.host.tasks.logit_checks import LogitChecks
from backend_plugin.host.tasks.logits_processors import LogitsProcessors
from backend_plugin.host.tasks.task import ComputedStep, StepOutput
from backend_plugin.runner.head import Head
from backend_plugin.runner.in_flight import TokensInFlight
from backend_plugin.runner.recurrent import remember_states
from backend_plugin.runner.request import Request
from backend_plugin.runner.sampler import Sampler
from backend_plugin.runner.sampling.logprobs import ScoreMode
from backend_plugin.runner.sampling.rules import LogitRules
from backend_plugin.runner.speculation.network import NetworkProposer
from backend_plugin.runner.speculation.ngram import NgramProposer
from backend_plugin.runner.speculation.proposer import Proposer
from backend_plugin.runner.speculation.speculator import Speculator
from backend_plugin.runner.step import ForwardPass, StepResult, complete_step, sample_step
from backend_plugin.settings import Options


class Generation:
    """A `Task`. Only the last pipeline stage samples, and only its first rank answers."""

    names: ClassVar[tuple[str, ...]] = ("generate",)
    waits_for_grammar: ClassVar[bool] = True
    needs_cache: ClassVar[bool] = True

    def __init__(
        self,
        config: VllmConfig,
        stage: Stage,
        compute_logits: Callable[[Tensor], Tensor],
        drafter: Drafter | None,
    ) -> None:
        self._config, self._stage, self._drafter = config, stage, drafter
        self._shards, device = get_tp_group(), current_device()
        model_config = config.model_config
        self._vocab_size = model_config.get_vocab_size()
        # With one sequence of seeds, replicas would give the same samples for the same prompt.
        replica = config.parallel_config.data_parallel_index
        self._seeds = random.Random(
            f"{model_config.seed}/{replica}" if replica else model_config.seed
        )
        when, _, kind = model_config.logprobs_mode.partition("_")
        sampler = Sampler(
            device.ops,
            ScoreMode(processed=when == "processed", normalised=kind == "logprobs"),
            masked_token_ids(model_config),
        )
        self._checks = LogitChecks(config)
        capabilities = device.capabilities
        uploads = capabilities.asynchronous and not capabilities.static_shapes
        self.head = Head(
            compute_logits, sampler, self._checks.counts_nans, device.ops if uploads else None
        )
        self.in_flight: TokensInFlight | None = None
        if config.scheduler_config.async_scheduling:
            most_rows = config.scheduler_config.max_num_seqs
            self.in_flight = TokensInFlight(device, most_rows, self._shards.broadcast)
        self._markers = thinking_markers(config)
        self._processors = LogitsProcessors(config) if stage.is_last else None
        self.speculator: Speculator | None = None
        self._drafts: dict[str, list[int]] = {}

    def start(self, cache: KVCache) -> None:
        config = self._config
        if config.speculative_config and self._stage.is_last:
            self.speculator = Speculator(
                self._create_proposer(config.speculative_config, cache),
                config.model_config.max_model_len,
                Options.parse(config.additional_config).adaptive_drafting,
                self._agree,
            )

    def admit(self, new: NewRequestData) -> Request:
        prompt, spare_seed = prompt_token_ids(new), self._seeds.getrandbits(64)
        request = Request(
            id=new.req_id,
            token_ids=list(new.prefill_token_ids or prompt),
            prompt_len=len(prompt),
            sampling=sampling_settings(
                new.sampling_params, self._vocab_size, spare_seed, len(prompt), self._markers
            ),
            block_ids=[list(group) for group in new.block_ids],
            computed=new.num_computed_tokens,
        )
        if new.prompt_embeds is not None:
            # The tokens that stand in for embeddings must not draw a repetition penalty.
            real = compress(new.prompt_token_ids or (), new.prompt_is_token_ids or repeat(True))
            request.rules = LogitRules(request.sampling, len(prompt), list(real))
        if self._processors:
            request.processors = self._processors.for_request(new, len(prompt))
        request.failure = _problem_with(request)
        return request

    def finish(self, step: ComputedStep, grammar: GrammarOutput | None) -> StepOutput:
        forward = step.forward
        if not self._stage.is_last:
            # This stage keeps the recurrent state after every draft. It learns which one stands
            # from the count of computed tokens that the scheduler sends with the next step.
            remember_states(forward.batch, forward.plan)
            return EMPTY_MODEL_RUNNER_OUTPUT
        masks = grammar_masks(grammar, step.scheduled) if grammar else {}
        if self.in_flight:
            self.in_flight.settle()
            pending = self.in_flight.launch(sample_step(forward, self.head, masks))
            return LaterOutput(lambda: self._output(step, pending.result()))
        result = complete_step(sample_step(forward, self.head, masks), self._agree)
        if self.speculator:
            most = step.scheduled.num_spec_tokens_to_schedule
            seconds = time.perf_counter() - step.started
            self._drafts = self.speculator.draft(forward, result, most, seconds)
        return self._output(step, result)

    def finish_trial(self, forward: ForwardPass) -> None:
        if self._stage.is_last:
            result = complete_step(sample_step(forward, self.head, {}), self._agree)
            self._checks.require_sound(result)
            if self.speculator:
                self.speculator.proposer.propose(forward, result, [1])

    def _output(self, step: ComputedStep, result: StepResult) -> ModelRunnerOutput:
        failures = {**self._checks.failures_in(result), **step.failures}
        if not self._shards.is_first_rank:
            return EMPTY_MODEL_RUNNER_OUTPUT
        # In a pipeline, the drafts must reach the scheduler together with the tokens before them.
        drafts = None if self._stage.is_first else self._drafts
        return runner_output(step.forward.batch, result, drafts, failures)

    def take_drafts(self) -> DraftTokenIds | None:
        drafts, self._drafts = self._drafts, {}
        return DraftTokenIds(list(drafts), list(drafts.values())) if drafts else None

    def _create_proposer(self, speculation: SpeculativeConfig, cache: KVCache) -> Proposer:
        if (drafter := self._drafter) is None:
            return NgramProposer(speculation.prompt_lookup_min, speculation.prompt_lookup_max)
        drafter.cache = cache
        most_tokens = self._config.scheduler_config.max_num_batched_tokens
        return NetworkProposer(drafter, cache.groups_of(drafter.layer_names), most_tokens)

    def _agree(self, choices: list[int]) -> list[int]:
        """Every tensor-parallel rank takes the first one's choices."""
        return self._shards.broadcast_object(choices)


def _problem_with(request: Request) -> str | None:
    """What the front end could not see, and would otherwise be ignored."""
    settings = request.sampling
    if settings.thinking_budget is not None and request.thinking is None:
        return (
            "thinking_token_budget cannot be kept: the text that ends reasoning has a token "
            "outside the model's vocabulary. Check --reasoning-parser and --reasoning-config."
        )
    if scores := request.candidate_scores:
        positions = max(request.prompt_len - 1 - settings.candidates_start, 0)
        if len(scores.result) != positions or request.computed > settings.candidates_start:
            return "prompt_logprob_token_ids cannot score a prompt that is streamed in parts."
    return None
