"""Checks vLLM's SamplingParams, and turns them into the runner's settings."""

import math
import sys
from collections.abc import Iterator, Sequence

import msgspec
import numpy as np
from numpy.typing import NDArray
from vllm.config import ModelConfig, VllmConfig
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams

from backend_plugin.compat.versions import VLLM, is_open
from backend_plugin.runner.sampling.settings import SamplingSettings
from backend_plugin.runner.sampling.thinking import ThinkingMarkers
from backend_plugin.transfer.tickets import ticket_in

# A request that sets any field not named here fails, so a new one is never ignored.
HANDLED_FIELDS = frozenset({
    # By the runner.
    "allowed_token_ids", "bad_words", "extra_args", "frequency_penalty", "logit_bias",
    "logprob_token_ids", "logprobs", "min_p", "min_tokens", "presence_penalty",
    "prompt_logprob_start", "prompt_logprob_token_ids", "prompt_logprobs", "repetition_penalty",
    "seed", "structured_outputs", "temperature", "thinking_token_budget", "top_k", "top_p",
    # By vLLM's front end and scheduler.
    "detokenize", "flat_logprobs", "ignore_eos", "include_stop_str_in_output", "max_tokens", "n",
    "output_kind", "output_text_buffer_length", "repetition_detection", "skip_clone",
    "skip_reading_prefix_cache", "skip_special_tokens", "spaces_between_special_tokens", "stop",
    "stop_token_ids", "stream_interval",
})  # fmt: skip

# Refused when set. The list tells `backend-plugin drift` that we know of them.
REFUSED_FIELDS = frozenset({
    "routed_experts_prompt_start", "trace_decode_token_ids", "watermarking",
})  # fmt: skip

# A prefill instance puts this key in the `extra_args` of a request whose token nobody will read.
PREFILL_ONLY = "backend_plugin_prefill_only"
# From this release, `prompt_logprob_start` also applies to `prompt_logprobs`, and the scheduler
# ends a prefix cache hit there.
_START_BOUNDS_HITS = is_open(VLLM.at_least("0.34"))

_ALL_TOKENS = -1
_LARGEST_BIAS = 1e30  # an infinite one could leave no token to choose
# vLLM sends a request to its engine in this format, and would answer a failure with HTTP 500.
_ENCODER = msgspec.msgpack.Encoder(enc_hook=lambda _: None)
_OTHER_FIELDS = [
    field
    for field in msgspec.structs.fields(SamplingParams)
    if field.name not in HANDLED_FIELDS and not field.name.startswith("_")
]


def validate_sampling_params(params: SamplingParams) -> None:
    """Raise the error that vLLM turns into this request's failure, HTTP 400."""
    for parameter, problem in _problems(params):
        raise VLLMValidationError(f"{parameter} {problem}.", parameter=parameter)


def sampling_settings(
    params: SamplingParams,
    vocab_size: int,
    spare_seed: int,
    prompt_len: int = 0,
    markers: ThinkingMarkers | None = None,
) -> SamplingSettings:
    """`spare_seed` is used if the request has no seed of its own."""
    start = params.prompt_logprob_start or 0

    def count(logprobs: int | None) -> int | None:
        if logprobs is None:
            return None
        return vocab_size if logprobs == _ALL_TOKENS else min(logprobs, vocab_size)

    # vLLM checks some token ids against the tokenizer, which can be larger than the model.
    def known(token: int) -> bool:
        return 0 <= token < vocab_size

    return SamplingSettings(
        seed=spare_seed if params.seed is None else params.seed,
        temperature=params.temperature,
        top_k=max(params.top_k, 0),
        top_p=params.top_p,
        min_p=params.min_p,
        repetition_penalty=params.repetition_penalty,
        frequency_penalty=params.frequency_penalty,
        presence_penalty=params.presence_penalty,
        logit_bias=params.logit_bias or {},
        allowed_token_ids=params.allowed_token_ids or (),
        bad_words=[word for word in params.bad_words_token_ids or () if word and known(word[-1])],
        max_tokens=params.max_tokens or sys.maxsize,
        min_tokens=params.min_tokens,
        stop_token_ids=sorted(filter(known, params.all_stop_token_ids)),
        logprobs=count(params.num_logprobs),
        logprob_token_ids=params.logprob_token_ids or (),
        prompt_logprobs=count(params.prompt_logprobs),
        prompt_logprobs_start=start if _START_BOUNDS_HITS else 0,
        candidates=_candidates(params, max(prompt_len - 1 - start, 0)),
        candidates_start=start,
        thinking_budget=params.thinking_token_budget,
        thinking_markers=markers,
    )


def thinking_markers(config: VllmConfig) -> ThinkingMarkers | None:
    """None if no budget can be kept: there are no markers, or the model cannot write them."""
    if (reasoning := config.reasoning_config) is None or not reasoning.enabled:
        return None
    markers = ThinkingMarkers(
        start=list(reasoning.reasoning_start_token_ids),
        end=list(reasoning.natural_reasoning_end_token_ids),
        forced_end=list(reasoning.reasoning_end_token_ids),
    )
    return markers if max(markers.forced_end) < config.model_config.get_vocab_size() else None


def masked_token_ids(model_config: ModelConfig) -> Sequence[int]:
    """The tokens that no request may sample."""
    # This tests the version, and not whether the field exists. If vLLM renamed the field, a test
    # for it would quietly fail, and masked tokens would be sampled.
    return (model_config.masked_token_ids or ()) if is_open(VLLM.at_least("0.35")) else ()


def _candidates(params: SamplingParams, positions: int) -> NDArray[np.int32] | None:
    if params.prompt_logprob_token_ids is None:
        return None
    ids = np.asarray(params.prompt_logprob_token_ids, np.int32)
    # vLLM 0.31 takes one list for all positions, and later releases take a row for each.
    return np.broadcast_to(ids, (positions, len(ids))) if ids.ndim == 1 else ids


def _problems(params: SamplingParams) -> Iterator[tuple[str, str]]:
    extra = params.extra_args or {}
    if "kv_transfer_params" in extra and ticket_in(extra["kv_transfer_params"]) is None:
        yield "kv_transfer_params", "are set by `backend-plugin proxy` alone: leave them out"
    for name in ("ec_transfer_params", PREFILL_ONLY):
        if name in extra:
            yield name, "is not supported by vllm-backend-plugin: leave it out"
    for field in _OTHER_FIELDS:
        value = getattr(params, field.name)
        off = value is None or value is False or (isinstance(value, dict | list) and not value)
        if not off and not (type(value) is type(field.default) and value == field.default):
            yield field.name, "is not supported by vllm-backend-plugin: leave it out"
    for name in sorted(HANDLED_FIELDS):
        try:
            _ENCODER.encode(getattr(params, name, None))
        except OverflowError:
            yield name, "holds an integer that does not fit in 64 bits"
        except UnicodeEncodeError:
            yield name, "holds text that is not valid Unicode"
    for name in ("temperature", "top_p", "min_p", "repetition_penalty"):
        if not math.isfinite(getattr(params, name)):
            yield name, "must be finite"
    if not all(abs(bias) <= _LARGEST_BIAS for bias in (params.logit_bias or {}).values()):
        yield "logit_bias", f"must be a number from -{_LARGEST_BIAS:g} to {_LARGEST_BIAS:g}"
    if params.skip_reading_prefix_cache is False and not _START_BOUNDS_HITS:
        for name in ("prompt_logprobs", "prompt_logprob_token_ids"):
            if getattr(params, name) is not None:
                yield "skip_reading_prefix_cache", f"cannot be false with {name} before vLLM 0.34"
