"""Whole engines on the vendor's schemas, against the reference device."""

from functools import cache

import pytest
import torch

from tests.npu.serving import LENIENT_CANN, NEW_CANN, OLD_CANN, ascend, reference
from tests.support import drafters
from tests.support.engine import (
    SMOLLM,
    assert_same,
    counter,
    engine,
    generate,
    generate_staggered,
    greedy,
    runner_of,
)
from tests.support.tiny_models import tiny_model
from tests.support.truth import random_prompts

FUSED = {"npu_fused_infer_attention_score", "npu_scatter_pa_kv_cache"}
ATB = {
    "_npu_flash_attention",
    "_npu_paged_attention",
    "_npu_paged_attention_splitfuse",
    "_npu_reshape_and_cache",
}
