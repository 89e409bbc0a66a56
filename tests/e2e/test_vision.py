import base64

import openai
import pytest

from backend_plugin.compat.probes import has_symbol
from backend_plugin.core.errors import PluginError
from tests.support.engine import assert_same, engine, on_device
from tests.support.hub import SMOLVLM
from tests.support.server import serve
from tests.support.vision import (
    NAN_PIXELS,
    QWEN_IMAGE,
    assert_true,
    disc,
    png_bytes,
    show,
    tiny_qwen_vl,
)

RED, BLUE = disc("red"), disc("blue", (64, 128))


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
@pytest.mark.exhaustive
def test_smolvlm_sees_the_colour(device):
    whole = {"do_image_splitting": False}
    text = "<|im_start|>User:<image>What colour is the shape?<end_of_utterance>\nAssistant:"
    requests = [(text, [RED])]
    outputs, again, _ = on_device(device, show, SMOLVLM, requests, mm_processor_kwargs=whole)
    assert "red" in outputs[0].outputs[0].text.lower()
    assert_same(again, outputs)
    if device == "cpu":
        assert_true(SMOLVLM, requests, outputs, **whole)


def test_the_chat_api_with_corrupt_images_and_bad_options(tmp_path):
    def ask(*images, **options):
        urls = (f"data:image/png;base64,{base64.b64encode(data).decode()}" for data in images)
        content = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
        messages = [{"role": "user", "content": [*content, {"type": "text", "text": " shows"}]}]
        answer = client.chat.completions.create(
            model=tiny_qwen_vl(),
            messages=messages,
            max_tokens=6,
            temperature=0,
            extra_body={"mm_processor_kwargs": options} if options else None,
        )
        return answer.choices[0].message.content

    red, blue = png_bytes(RED), png_bytes(BLUE)
    flags = ["--dtype=float32", "--max-num-batched-tokens=24", "--max-num-seqs=4"]
    flags += ["--trust-request-mm-kwargs", "--no-mm-device-do-normalize"]
    with serve(tiny_qwen_vl(), *flags, log=tmp_path / "log") as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)
        first = ask(red, blue, red)
        assert first != ask(blue, red, blue)
        for corrupt in (b"not an image", red[: len(red) // 2]):
            with pytest.raises(openai.BadRequestError, match=r"(?i)image"):
                ask(red, corrupt)
        with pytest.raises(openai.BadRequestError, match="merge_size cannot change"):
            ask(red, merge_size=1)
        # Only the worker can find this one, and older releases have no way to pass its reason on.
        explains = has_symbol("vllm.v1.engine:EngineCoreOutput.error")
        error = openai.BadRequestError if explains else openai.InternalServerError
        with pytest.raises(error, match="NaN" if explains else "Internal server error"):
            ask(red, **NAN_PIXELS)
        assert ask(red, blue, red) == first


@pytest.mark.parametrize(
    "setting", [{"video_pruning_rate": 0.5}, {"enable_mm_embeds": True}, {"mm_encoder_only": True}]
)
def test_settings_that_would_fail_a_later_request_are_refused(setting):
    flag = "--" + next(iter(setting)).replace("_", "-")
    with pytest.raises(PluginError, match=flag), engine(tiny_qwen_vl(), **setting):
        pass
