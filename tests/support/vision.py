"""Images, and vision-language models to show them to."""

import io
from functools import cache

import pytest
import torch
from PIL import Image, ImageDraw

from tests.support.engine import chosen_logprobs, counter, engine, greedy, runner_of
from tests.support.hub import SMOLLM, downloaded, loadable
from tests.support.tiny_models import COMMON, model_folder, roughen

QWEN_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
# Processor options that pass every check of the front end, and overflow in the encoder.
NAN_PIXELS = {"image_std": [1e-38] * 3, "image_mean": [100.0] * 3}


def disc(colour, size=(96, 64)):
    image = Image.new("RGB", size, "white")
    ImageDraw.Draw(image).ellipse((8, 8, size[0] - 8, size[1] - 8), colour)
    return image


def png_bytes(image):
    image.save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


@cache
def tiny_qwen_vl():
    """Qwen3-VL, for M-RoPE and for image features that join several layers."""
    import transformers as hf

    folder = model_folder("qwen3-vl")
    names = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
    tokenizer = hf.AutoTokenizer.from_pretrained(downloaded(SMOLLM))
    tokenizer.add_special_tokens({"additional_special_tokens": names})
    start, end, image, video = tokenizer.convert_tokens_to_ids(names)
    pixels = {"patch_size": 8, "size": {"shortest_edge": 32**2, "longest_edge": 128**2}}
    hf.Qwen3VLProcessor(
        hf.Qwen2VLImageProcessor(**pixels),
        tokenizer,
        hf.Qwen3VLVideoProcessor(**pixels),
        chat_template=(
            "{% for m in messages %}{% for part in m.content %}"
            f"{{{{ part.text if part.type == 'text' else '{QWEN_IMAGE}' }}}}"
            "{% endfor %}{% endfor %}"
        ),
    ).save_pretrained(folder)

    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}
    config = hf.Qwen3VLConfig(
        text_config={
            **COMMON,
            "vocab_size": len(tokenizer),
            "head_dim": 16,
            "rope_parameters": {**rope, "mrope_interleaved": True},
        },
        vision_config={
            "depth": 2,
            "hidden_size": 32,
            "intermediate_size": 48,
            "num_heads": 2,
            "patch_size": 8,
            "out_hidden_size": COMMON["hidden_size"],
            "num_position_embeddings": 64,
            "deepstack_visual_indexes": [0],
            "initializer_range": 0.2,
        },
        vision_start_token_id=start,
        vision_end_token_id=end,
        image_token_id=image,
        video_token_id=video,
        tie_word_embeddings=False,
    )
    torch.manual_seed(0)
    roughen(hf.Qwen3VLForConditionalGeneration(config)).save_pretrained(folder)
    return str(folder)


def show(model, requests, **settings):
    """Each (text, images) in small chunks, under preemption, and then from the prefix cache."""
    inputs = [
        {"prompt": text, **({"multi_modal_data": {"image": images}} if images else {})}
        for text, images in requests
    ]
    settings = {"max_num_batched_tokens": 24, "block_size": 16, "max_num_seqs": 4, **settings}
    with engine(model, **settings) as llm:
        runner, encoded = runner_of(llm), []
        encode = runner.model.embed_multimodal
        runner.model.embed_multimodal = lambda **item: encoded.append(1) or encode(**item)
        core, outputs = llm.llm_engine, {}
        for index, prompt in enumerate(inputs):
            core.add_request(str(index), prompt, greedy(6))
        for step in range(500):
            if step == 2:
                core.reset_prefix_cache(reset_running_requests=True)
            outputs.update({out.request_id: out for out in core.step() if out.finished})
            if len(outputs) == len(inputs):
                break
        again = llm.generate(inputs, greedy(6), use_tqdm=False)
        assert counter(llm, "num_preemptions") > 0
        assert again[0].num_cached_tokens > 0
    return [outputs[str(index)] for index in range(len(inputs))], again, len(encoded)


def assert_true(model, requests, outputs, tolerance=1e-3, **processor_settings):
    truths = true_vision_logprobs(model, requests, outputs, **processor_settings)
    for truth, output in zip(truths, outputs, strict=True):
        completion = output.outputs[0]
        assert list(completion.token_ids) == truth.argmax(1).tolist()
        assert chosen_logprobs(completion) == pytest.approx(truth.amax(1).tolist(), abs=tolerance)


@torch.no_grad()
def true_vision_logprobs(model, requests, outputs, **processor_settings):
    """Per request, a row for each generated token."""
    import transformers as hf

    model = loadable(model)
    processor = hf.AutoProcessor.from_pretrained(model)
    network = hf.AutoModelForImageTextToText.from_pretrained(model, dtype=torch.float32).eval()
    rows = []
    for (text, images), output in zip(requests, outputs, strict=True):
        inputs = processor(
            text=[text],
            images=[images] if images else None,
            return_tensors="pt",
            **processor_settings,
        )
        assert inputs["input_ids"][0].tolist() == output.prompt_token_ids
        answer = torch.tensor([output.outputs[0].token_ids])
        tails = {
            "input_ids": answer,
            "attention_mask": answer * 0 + 1,
            "mm_token_type_ids": answer * 0,
            "token_type_ids": answer * 0,
        }
        inputs.update(
            {k: torch.cat([inputs[k], tail], 1) for k, tail in tails.items() if k in inputs}
        )
        rows.append(network(**inputs).logits[0, -answer.shape[1] - 1 : -1].log_softmax(-1))
    return rows
