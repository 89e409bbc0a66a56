"""A request with bad images or processor options fails alone, and spoils nothing for others."""

import pytest
import torch
from PIL import Image
from vllm.exceptions import VLLMValidationError

from tests.support.engine import assert_same, engine, greedy, runner_of, scheduler_of
from tests.support.patches import forced
from tests.support.ranks import on_ranks, ranks
from tests.support.vision import NAN_PIXELS, QWEN_IMAGE, assert_true, disc, tiny_qwen_vl

RED, BLUE = disc("red"), disc("blue", (64, 128))
# `_inject_faults` knows each image by its width in patches.
FAULTS = {
    4: "made the encoder raise ZeroDivisionError",
    6: "shape [7, 128] for 6 placeholder tokens",
    10: "NaN or infinite",
    14: "do not fit",
    16: "could not be given positions: KeyError",
    18: "[3, 1] positions for",
}


def small_vision_engine(**settings):
    """Its processor normalises the pixels, which lets a request's options make them infinite."""
    steps = {"max_num_batched_tokens": 64, "max_num_seqs": 8, "block_size": 16}
    return engine(tiny_qwen_vl(), **{**steps, "mm_device_do_normalize": False, **settings})


def text_for(images, ending="They"):
    return "Here are the pictures: " + f"{QWEN_IMAGE} and " * len(images) + ending


def prompt(*images, ending="They", **options):
    media = {"multi_modal_data": {"image": list(images)}} if images else {}
    return {"prompt": text_for(images, ending), "mm_processor_kwargs": options, **media}


def ask(llm, *prompts, max_tokens=6):
    return llm.generate(list(prompts), greedy(max_tokens), use_tqdm=False)


def assert_failed(output, cause):
    (completion,) = output.outputs
    assert (completion.finish_reason, list(completion.token_ids)) == ("error", [])
    assert cause in completion.stop_reason


def _inject_faults(runner):
    encode, place = runner.model.embed_multimodal, runner.model.get_mrope_input_positions

    def faulty_encode(**item):
        (rows,) = encode(**item)
        faults = {
            4: lambda: 1 / 0,
            6: lambda: torch.cat([rows, rows[:1]]),
            10: lambda: rows.index_fill(0, torch.tensor([2]), torch.nan),
            14: lambda: rows[:, 1:],
        }
        return (faults.get(int(item["image_grid_thw"][0, 2]), lambda: rows)(),)

    def faulty_place(tokens, items):
        widths = {int(item.data["image_grid_thw"].data[2]) for item in items}
        if 16 in widths:
            raise KeyError("grid")
        positions, shift = place(tokens, items)
        return positions[:, :1] if 18 in widths else positions, shift

    runner.model.embed_multimodal = faulty_encode
    runner.model.get_mrope_input_positions = faulty_place


def assert_faults_fail_alone(llm, bad_options):
    """Each bad request starts with a good image, whose blocks a good request then shares."""
    ending = "a long ending, which fills another block of the cache with nothing but its own words"
    good = [prompt(RED, ending=ending), prompt(), prompt(BLUE, RED), prompt(RED, BLUE)]
    expected = ask(llm, *good)
    with forced("checked_processor_options", False):
        *failures, answer = ask(
            llm, *(prompt(disc("blue", (32, 64)), **options) for options in bad_options), good[2]
        )
    for output in failures:
        assert_failed(output, "mm_processor_kwargs")
    assert_same([answer, *ask(llm, *good)], [expected[2], *expected])
    on_ranks(llm, _inject_faults)
    for width, cause in FAULTS.items():
        assert llm.reset_prefix_cache()
        bad = prompt(RED, disc("green", (8 * width, 32)), ending=ending)
        first, *others, twin = ask(llm, bad, *good, bad)
        assert_same(others, expected)
        assert others[0].num_cached_tokens >= 32
        # Every block but the last is cached now, and one token would end the request.
        (again,) = ask(llm, bad, max_tokens=1)
        for output in (first, twin, again):
            assert_failed(output, cause)
    assert scheduler_of(llm).kv_cache_manager.usage == 0


@pytest.mark.version_sensitive
def test_a_request_fails_alone_in_the_worker():
    with small_vision_engine() as llm:
        geometries = [{"patch_size": 4}, {"merge_size": 1}, {"merge_size": 4}]
        assert_faults_fail_alone(llm, [*geometries, NAN_PIXELS])
        with forced("requests_fail_alone", False):
            (unreported,) = ask(llm, prompt(RED, **NAN_PIXELS))
        assert unreported.outputs[0].finish_reason == "length"


@pytest.mark.parametrize("encoder_mode", ["weights", "data"])
def test_a_request_fails_alone_on_several_ranks(encoder_mode):
    layout = ranks(2, 2) if encoder_mode == "weights" else ranks(2)
    with small_vision_engine(mm_encoder_tp_mode=encoder_mode, **layout) as llm:
        assert_faults_fail_alone(llm, [{"patch_size": 4}])


def test_failures_are_forgotten_with_their_blocks():
    with small_vision_engine(num_gpu_blocks_override=12, max_model_len=128) as llm:
        for shade in range(20):
            (output,) = ask(llm, prompt(disc((shade, 0, 0)), **NAN_PIXELS))
            assert_failed(output, "NaN")
        assert 0 < len(runner_of(llm).media._failed_items.by_identifier) <= 12


@pytest.mark.version_sensitive
def test_the_front_end_refuses_bad_options_and_serves_the_rest():
    large, fresh = disc("red", (160, 160)), disc("yellow")
    refused = [
        ({"patch_size": 4}, "patch_size cannot change: the model's encoder was built for 8"),
        ({"images_kwargs": {"merge_size": 1}}, "merge_size cannot change"),
        ({"min_pixels": 10**12, "max_pixels": 10**12}, "min_pixels may be at most 32768"),
        ({"size": {"shortest_edge": 10**12, "longest_edge": 10**13}}, "size may be at most"),
        ({"max_pixels": 10**6}, "100 tokens long, but memory is set aside for 64"),
        ({"do_resize": False}, "100 tokens long"),
    ]
    normalising = [{"image_mean": [0.1, 0.2, 0.3]}, {"images_kwargs": {"do_rescale": True}}]
    harmless = [
        {"patch_size": 8, "merge_size": 2},
        {"size": {"shortest_edge": 32**2, "longest_edge": 48**2}},
        {"min_pixels": 32**2, "max_pixels": 48**2},
        {"do_normalize": True},
    ]
    with small_vision_engine(mm_device_do_normalize=None) as llm:
        # This model's encoder normalises the pixels itself from vLLM 0.32.
        if llm.llm_engine.model_config.multimodal_config.mm_device_do_normalize:
            refused += [(options, "would not be honoured") for options in normalising]
        else:
            harmless += normalising
        for options, message in refused:
            with pytest.raises(VLLMValidationError, match=message):
                ask(llm, prompt(fresh, large, **options))
        # The engine never got the image that came with a refused one.
        served = [([fresh], {"max_pixels": 10**6}), *(([BLUE], options) for options in harmless)]
        served += [([Image.new("RGB", size, "red")], {}) for size in [(1, 1), (1500, 8), (3, 500)]]
        with pytest.raises(ValueError, match=r"Failed to apply Qwen3VLProcessor.*5000x1"):
            ask(llm, prompt(Image.new("RGB", (5000, 1))))
        outputs = ask(llm, *(prompt(*images, **options) for images, options in served))
    served[0] = [fresh], {}  # its limit is above its size either way
    for (images, options), output in zip(served, outputs, strict=True):
        assert_true(tiny_qwen_vl(), [(text_for(images), images)], [output], **options)
