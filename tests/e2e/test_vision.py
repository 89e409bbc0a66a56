import base64

import openai
import pytest

from backend_plugin.core.errors import PluginError
from tests.support.engine import assert_same, chosen_logprobs, engine, on_device
from tests.support.server import serve
from tests.support.vision import (
    QWEN_IMAGE,
    SMOLVLM,
    disc,
    png_bytes,
    show,
    tiny_qwen_vl,
    true_vision_logprobs,
)

RED, BLUE = disc("red"), disc("blue", (64, 128))


def assert_true(model, requests, outputs, tolerance=1e-3, **processor_settings):
    truths = true_vision_logprobs(model, requests, outputs, **processor_settings)
    for truth, output in zip(truths, outputs, strict=True):
        completion = output.outputs[0]
        assert list(completion.token_ids) == truth.argmax(1).tolist()
        assert chosen_logprobs(completion) == pytest.approx(truth.amax(1).tolist(), abs=tolerance)


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.version_sensitive), "reference"]
)
def test_mrope_with_several_split_and_repeated_images(device):
    requests = [
        (f"Compare {QWEN_IMAGE} with {QWEN_IMAGE} and {QWEN_IMAGE}. They", [RED, BLUE, RED]),
        ("No picture here, only", []),
        (f"{QWEN_IMAGE} shows", [BLUE]),
    ]
    outputs, again, encoded = on_device(device, show, tiny_qwen_vl(), requests)
    assert encoded == 2
    assert_same(again, outputs)
    assert_true(tiny_qwen_vl(), requests, outputs)


@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_smolvlm_sees_the_colour(device):
    whole = {"do_image_splitting": False}
    text = "<|im_start|>User:<image>What colour is the shape?<end_of_utterance>\nAssistant:"
    requests = [(text, [RED])]
    outputs, again, _ = on_device(device, show, SMOLVLM, requests, mm_processor_kwargs=whole)
    assert "red" in outputs[0].outputs[0].text.lower()
    assert_same(again, outputs)
    if device == "cpu":
        assert_true(SMOLVLM, requests, outputs, **whole)


def test_the_chat_api_and_a_corrupt_image(tmp_path):
    def ask(*images):
        urls = (f"data:image/png;base64,{base64.b64encode(data).decode()}" for data in images)
        content = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
        messages = [{"role": "user", "content": [*content, {"type": "text", "text": " shows"}]}]
        answer = client.chat.completions.create(
            model=tiny_qwen_vl(), messages=messages, max_tokens=6, temperature=0
        )
        return answer.choices[0].message.content

    red, blue = png_bytes(RED), png_bytes(BLUE)
    flags = ["--dtype=float32", "--max-num-batched-tokens=24", "--max-num-seqs=4"]
    with serve(tiny_qwen_vl(), *flags, log=tmp_path / "log") as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)
        first = ask(red, blue, red)
        assert first != ask(blue, red, blue)
        for corrupt in (b"not an image", red[: len(red) // 2]):
            with pytest.raises(openai.APIStatusError, match=r"(?i)image"):
                ask(red, corrupt)
        assert ask(red, blue, red) == first


@pytest.mark.parametrize(
    "setting", [{"video_pruning_rate": 0.5}, {"enable_mm_embeds": True}, {"mm_encoder_only": True}]
)
def test_settings_that_would_fail_a_later_request_are_refused(setting):
    flag = "--" + next(iter(setting)).replace("_", "-")
    with pytest.raises(PluginError, match=flag), engine(tiny_qwen_vl(), **setting):
        pass
