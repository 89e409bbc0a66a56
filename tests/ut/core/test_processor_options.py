import pytest
from hypothesis import given
from hypothesis import strategies as st

from backend_plugin.core.processor_options import MAX_UNSHRUNK_PIXELS, option_problems

QWEN = [
    {"patch_size": 16, "merge_size": 2, "size": {"shortest_edge": 2**16, "longest_edge": 2**24}}
]
SMOLVLM = [{"size": {"longest_edge": 2048}, "max_image_size": {"longest_edge": 512}}]


@pytest.mark.parametrize(
    ("own", "options"),
    [
        (QWEN, {"min_pixels": 3136, "max_pixels": 10**12, "fps": 2.0, "image_token_id": 151655}),
        (QWEN, {"size": {"shortest_edge": 2**20, "longest_edge": 10**12}, "patch_size": 16}),
        (SMOLVLM, {"do_image_splitting": False, "size": {"longest_edge": 1024}}),
        (SMOLVLM, {"images_kwargs": {"max_image_size": {"longest_edge": 512}}}),
        ([{"sampling_rate": 16000}], {"sampling_rate": 16000, "max_dynamic_patch": 24}),
    ],
)
def test_harmless_options_pass(own, options):
    assert option_problems(options, own, pixels=4000 * 3000) == []


@pytest.mark.parametrize(
    ("own", "options", "problem"),
    [
        (SMOLVLM, {"max_image_size": {"longest_edge": 256}}, "max_image_size cannot change"),
        (SMOLVLM, {"size": {"longest_edge": 10**5}}, "size may be at most 4096"),
        (SMOLVLM, {"pad_size": {"height": 10**6, "width": 8}}, "pad_size may be at most 4096"),
        (QWEN, {"size": {"shortest_edge": 10**9, "longest_edge": 10**9}}, "size may be at most"),
        (QWEN, {"videos_kwargs": {"min_pixels": float("inf")}}, "min_pixels may be at most"),
        (QWEN, {"padding": "max_length", "max_length": 10**10}, "max_length may be at most"),
        (QWEN, {"min_patches": 1000}, "min_patches may be at most 128"),
        (QWEN, {"max_pixels": 10**12}, "With this max_pixels, an image may have"),
        (QWEN, {"do_resize": False}, "With this do_resize, an image may have"),
        (QWEN, {"fps": [1] * 5000}, "4096 values"),
        (QWEN, {"a": [[[[[[[[[1]]]]]]]]]}, "nested 8 deep"),
    ],
)
def test_bad_options_are_named(own, options, problem):
    (found,) = option_problems(options, own, pixels=MAX_UNSHRUNK_PIXELS + 1)
    assert problem in found


NAMES = st.sampled_from(
    ["size", "patch_size", "min_pixels", "images_kwargs", "shortest_edge", "longest_edge", "other"]
)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=3),
)


@given(st.dictionaries(NAMES, JSON))
def test_no_other_options_hide_a_change_of_geometry(options):
    problems = option_problems({**options, "merge_size": 3}, QWEN, pixels=1)
    assert any("merge_size cannot change" in one or "nested" in one for one in problems)
