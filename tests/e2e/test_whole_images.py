"""Gemma 3 and Gemma 4, in which the tokens of an image attend to each other."""

import dataclasses
from unittest import mock

import pytest

from backend_plugin.compat.versions import VLLM, is_open
from backend_plugin.core.errors import PluginError
from backend_plugin.host.current import current_device
from tests.support.engine import assert_same, engine, greedy, scheduler_of
from tests.support.gemma_vision import IMAGE, tiny_gemma_with_images
from tests.support.patches import forced
from tests.support.scripted import NGRAM
from tests.support.vision import assert_true, disc, show

RED, BLUE = disc("red"), disc("blue", (64, 128))
# A step holds one image, but not two.
SETTINGS = {
    "gemma3": {"max_num_batched_tokens": 64},
    "gemma4": {"max_num_batched_tokens": 96, "limit_mm_per_prompt": {"video": 0, "audio": 0}},
}
SETTINGS["gemma4-unified"] = SETTINGS["gemma4"]


def requests_for(name):
    """The last one shares a prefix with the first, whose last whole block ends inside the image."""
    image = IMAGE[name]
    return [
        (f"Compare {image} with {image} and {image}. They", [RED, RED, BLUE]),
        ("No picture here, only", []),
        (f"Compare {image}!", [RED]),
    ]


def use_the_masks_of_generate(monkeypatch):
    """Unlike `generate` and vLLM, a bare pass of this class looks ahead in every layer."""
    from transformers.models.gemma4_unified import modeling_gemma4_unified as unified

    if not hasattr(unified, "create_masks_for_vision_model"):
        pytest.skip("This release of transformers has only Gemma 3's masks for this class.")
    monkeypatch.setattr(unified, "create_masks_for_generate", unified.create_masks_for_vision_model)


@pytest.mark.version_sensitive
@pytest.mark.parametrize(
    "name", ["gemma3", "gemma4", pytest.param("gemma4-unified", marks=pytest.mark.exhaustive)]
)
def test_images_agree_with_transformers_and_keep_their_bits(monkeypatch, name):
    if name == "gemma4-unified":
        use_the_masks_of_generate(monkeypatch)
    model, requests = tiny_gemma_with_images(name), requests_for(name)
    outputs, again, _ = show(model, requests, **SETTINGS[name])
    assert_true(model, requests, outputs)
    assert_same(again, outputs, tolerance=0)


@pytest.mark.version_sensitive
@pytest.mark.skipif(is_open(VLLM.at_least("0.32")), reason="It shows a fault of vLLM 0.31.")
def test_a_repeated_image_stays_whole_only_with_its_patch():
    with forced("cached_images_stay_whole", False), pytest.raises(PluginError, match="inside an"):
        show(tiny_gemma_with_images("gemma3"), requests_for("gemma3"), **SETTINGS["gemma3"])


def test_gemma_4s_encoder_needs_its_patch():
    with (
        forced("encoder_memory_query", False),
        mock.patch("torch.accelerator.get_memory_info", side_effect=RuntimeError("no GPU")),
        pytest.raises(PluginError, match=r"cannot take images here.*no GPU"),
        engine(tiny_gemma_with_images("gemma4"), **SETTINGS["gemma4"]),
    ):
        pass


def test_a_step_that_could_never_hold_an_image_is_refused():
    message = "--long-prefill-token-threshold is 32. Raise it to"
    with (
        pytest.raises(PluginError, match=message),
        engine(tiny_gemma_with_images("gemma3"), long_prefill_token_threshold=32),
    ):
        pass


@pytest.mark.parametrize(
    ("drafts", "requests"),
    [(3, 16), *(pytest.param(*x, marks=pytest.mark.exhaustive) for x in [(40, 16), (3, 1)])],
)
def test_the_default_step_holds_a_video_and_the_drafts(drafts, requests):
    """With one request, vLLM would also cut the step down to --max-model-len."""
    model, speculation = tiny_gemma_with_images("gemma4"), {"num_speculative_tokens": drafts}
    with engine(model, speculative_config=NGRAM | speculation, max_num_seqs=requests) as llm:
        assert scheduler_of(llm).max_num_scheduled_tokens >= 2496 + 1 + drafts
        text, images = requests_for("gemma4")[2]
        prompt = {"prompt": text, "multi_modal_data": {"image": images}}
        outputs = llm.generate([prompt], greedy(6), use_tqdm=False)
    assert_true(model, [(text, images)], outputs)


def test_a_device_without_the_op_is_refused(monkeypatch):
    device = current_device()
    causal = dataclasses.replace(device.capabilities, lookahead_attention=False)
    monkeypatch.setattr(device, "capabilities", causal)
    with (
        pytest.raises(PluginError, match=r"over images on the cpu device.*--language-model-only"),
        engine(tiny_gemma_with_images("gemma3")),
    ):
        pass
