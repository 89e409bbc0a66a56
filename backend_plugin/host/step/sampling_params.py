"""Checks vLLM's SamplingParams, and turns them into the runner's settings."""

import math
import sys
from collections.abc import Iterator, Sequence

import msgspec
from vllm.config import ModelConfig
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams

from backend_plugin.compat.versions import VLLM, is_open
from backend_plugin.runner.sampling.settings import SamplingSettings
from backend_plugin.transfer.tickets import ticket_in

# A request that sets any field not named here fails, so a new one is never ignored.
HANDLED_FIELDS = frozenset({
    # By the runner.
    "allowed_token_ids", "bad_words", "frequency_penalty", "logit_bias", "logprob_token_ids",
    "logprobs", "min_p", "min_tokens", "presence_penalty", "prompt_logprobs", "repetition_penalty",
    "seed", "structured_outputs", "temperature", "top_k", "top_p",
    # By vLLM's front end and scheduler.
    "detokenize", "flat_logprobs", "ignore_eos", "include_stop_str_in_output", "max_tokens", "n",
    "output_kind", "output_text_buffer_length", "repetition_detection", "skip_clone",
    "skip_reading_prefix_cache", "skip_special_tokens", "spaces_between_special_tokens", "stop",
    "stop_token_ids", "stream_interval",
})  # fmt: skip

# Refused when set. The list tells `backend-plugin drift` that we know of them.
REFUSED_FIELDS = frozenset({
    "extra_args", "prompt_logprob_start", "prompt_logprob_token_ids", "routed_experts_prompt_start",
    "thinking_token_budget", "trace_decode_token_ids", "watermarking",
})  # fmt: skip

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


def sampling_settings(params: SamplingParams, vocab_size: int, spare_seed: int) -> SamplingSettings:
    """`spare_seed` is used if the request has no seed of its own."""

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
    )


def masked_token_ids(model_config: ModelConfig) -> Sequence[int]:
    """The tokens that no request may sample."""
    # This tests the version, and not whether the field exists. If vLLM renamed the field, a test
    # for it would quietly fail, and masked tokens would be sampled.
    return (model_config.masked_token_ids or ()) if is_open(VLLM.at_least("0.35")) else ()


def _problems(params: SamplingParams) -> Iterator[tuple[str, str]]:
    for field in _OTHER_FIELDS:
        value = getattr(params, field.name)
        if field.name == "extra_args" and value and "kv_transfer_params" in value:
            value = dict(value)
            if ticket_in(value.pop("kv_transfer_params")) is None:
                yield (
                    "kv_transfer_params",
                    "are set by `backend-plugin proxy` alone: leave them out",
                )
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
    if params.prompt_logprobs is not None and params.skip_reading_prefix_cache is False:
        yield "skip_reading_prefix_cache", "cannot be false: prompt_logprobs scores every token"
