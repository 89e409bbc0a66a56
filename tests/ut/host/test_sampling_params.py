import math

import msgspec
import pytest
from vllm import SamplingParams
from vllm.exceptions import VLLMValidationError

from backend_plugin.host.step.sampling_params import (
    HANDLED_FIELDS,
    PREFILL_ONLY,
    REFUSED_FIELDS,
    sampling_settings,
    validate_sampling_params,
)

FIELDS = {f.name for f in msgspec.structs.fields(SamplingParams) if not f.name.startswith("_")}


def test_every_field_is_handled_or_refused():
    assert FIELDS - HANDLED_FIELDS == FIELDS & REFUSED_FIELDS


@pytest.mark.parametrize("field", sorted(FIELDS & REFUSED_FIELDS))
def test_a_refused_field_fails_by_name(field):
    params = SamplingParams()
    validate_sampling_params(params)
    setattr(params, field, [3])
    with pytest.raises(VLLMValidationError, match=f"^{field} is not supported"):
        validate_sampling_params(params)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("repetition_penalty", math.inf),
        ("logit_bias", {1: math.nan}),
        ("logit_bias", {1: -math.inf}),
    ],
)
def test_numbers_that_would_poison_the_logits(field, value):
    params = SamplingParams()
    setattr(params, field, value)
    with pytest.raises(VLLMValidationError, match=field):
        validate_sampling_params(params)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("top_k", 2**70),
        ("seed", -(2**70)),
        ("max_tokens", 2**64),
        ("stop_token_ids", [2**70]),
        ("logit_bias", {2**70: 1.0}),
        ("stop", ["\ud800"]),
        ("extra_args", {"word": "\ud800"}),
        ("thinking_token_budget", 2**70),
    ],
)
def test_values_that_cannot_be_sent_to_the_engine(field, value):
    params = SamplingParams()
    setattr(params, field, value)
    with pytest.raises(VLLMValidationError, match=f"^{field} holds"):
        validate_sampling_params(params)


@pytest.mark.parametrize("key", ["kv_transfer_params", "ec_transfer_params", PREFILL_ONLY])
def test_a_client_cannot_set_the_extra_args_that_instances_send_each_other(key):
    with pytest.raises(VLLMValidationError, match=f"^{key} "):
        validate_sampling_params(SamplingParams(extra_args={key: {"host": "other"}}))


def test_settings_never_index_past_the_vocabulary():
    params = SamplingParams(logprobs=-1, prompt_logprobs=20, stop_token_ids=[3, 99], top_k=-1)
    settings = sampling_settings(params, vocab_size=10, spare_seed=5)
    assert (settings.logprobs, settings.prompt_logprobs) == (10, 10)
    assert (settings.stop_token_ids, settings.top_k, settings.seed) == ([3], 0, 5)
