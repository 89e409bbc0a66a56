"""One request's sampling settings, free of vLLM's types."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from backend_plugin.runner.sampling.thinking import ThinkingMarkers


@dataclass(frozen=True)
class SamplingSettings:
    seed: int = 0
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    allowed_token_ids: Sequence[int] = ()  # empty allows all
    bad_words: Sequence[Sequence[int]] = ()
    max_tokens: int = sys.maxsize
    min_tokens: int = 0
    stop_token_ids: Sequence[int] = ()  # held back until min_tokens
    logprobs: int | None = None  # how many of the likeliest tokens to report
    logprob_token_ids: Sequence[int] = ()  # report these instead
    prompt_logprobs: int | None = None
    prompt_logprobs_start: int = 0  # the first position whose next token is scored
    # [positions, count]: the tokens to score at each prompt position from `candidates_start` on.
    candidates: NDArray[np.int32] | None = None
    candidates_start: int = 0
    thinking_budget: int | None = None  # it needs `thinking_markers`
    thinking_markers: ThinkingMarkers | None = None
