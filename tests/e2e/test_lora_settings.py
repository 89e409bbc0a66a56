"""LoRA adapters together with the engine's other features, each of which needs its own engine."""

import re
from pathlib import Path

import pytest
import torch

from backend_plugin.core.errors import PluginError, UnsupportedError
from tests.data import write_gguf
from tests.support import drafters
from tests.support.adapters import (
    altered,
    answer,
    assert_follow,
    bits,
    distance,
    failure_in,
    named,
    overwrite,
    run_with_adapters,
    three_adapters,
    write_adapter,
)
from tests.support.checkpoints import refusal
from tests.support.engine import counter, engine, greedy, inspect_in_process, on_device
from tests.support.estimate import estimate_model
from tests.support.float_checkpoints import in_small_floats
from tests.support.quantized import quantized
from tests.support.ranks import ranks
from tests.support.scenarios import PROMPTS, small_engine, speculating_engine
from tests.support.tiny_models import tiny_model
from tests.support.truth import true_model
from tests.support.vision import disc, tiny_qwen_vl

SHORT = PROMPTS[1]


def exhaustive(*values, **settings):
    return pytest.param(*values, marks=pytest.mark.exhaustive, **settings)


@pytest.mark.parametrize("settings", [{}, exhaustive({"quantization": "int8"})], ids=str)
def test_a_request_has_the_same_bits_in_any_batch_and_the_base_model_has_its_own(settings):
    model, settings = tiny_model("llama"), {"dtype": "bfloat16", **settings}
    with small_engine(model, **settings) as llm:
        plain = answer(llm, PROMPTS[:4], [None])
        with pytest.raises(UnsupportedError, match="LoRA without --enable-lora"):
            llm.llm_engine.add_lora(named(model))
    with small_engine(model, enable_lora=True, max_loras=3, **settings) as llm:
        adapters = [*map(named, three_adapters(model)), None]
        pairs = [(prompt, adapter) for prompt in PROMPTS[:4] for adapter in adapters]
        alone = [answer(llm, [prompt], [adapter])[0] for prompt, adapter in pairs]
        assert llm.reset_prefix_cache()
        together = answer(llm, [prompt for prompt, _ in pairs], adapters, preempt_at=(9,))
    assert list(map(bits, together)) == list(map(bits, alone))
    assert list(map(bits, together[3::4])) == list(map(bits, plain))
    assert len({str(bits(output)) for output in together}) == len(pairs)


@pytest.mark.exhaustive
def test_the_reference_device():
    model = tiny_model("llama")
    folders = three_adapters(model)
    outputs = on_device("reference", run_with_adapters, model, [*folders, None], PROMPTS)
    assert_follow([*folders, model], outputs)


def weights_of(kind):
    """A checkpoint, the engine's settings for it, and a model of floats with the same values."""
    source = tiny_model("llama", initializer_range=0.08)
    if kind in ("int8", "int4"):
        return source, {"quantization": kind}, true_model(source)
    if kind.startswith("gguf-"):
        name = kind.removeprefix("gguf-")
        twin = write_gguf.seeded_model(*write_gguf.MODELS[name])
        return write_gguf.FOLDER / f"{name}.gguf", {}, twin
    stored, floats = (in_small_floats if "fp8" in kind else quantized)(source, kind)
    return stored, {}, true_model(str(floats))


# The tolerances are the error of each format without an adapter. The cpu device rounds the inputs
# of integer weights to 8 bits, and rounding on load changes the weights too.
@pytest.mark.parametrize(
    ("kind", "tolerance"),
    [
        ("gptq-ordered", 0.05),
        ("gguf-llama", 0.05),
        exhaustive("gguf-qwen35", 0.05),
        exhaustive("gguf-gemma4-moe", 0.05),
        exhaustive("awq", 0.05),
        exhaustive("fp8-blocks", 1e-3),
        exhaustive("int8", 0.05),
        exhaustive("int4", 0.5),
    ],
)
def test_quantized_weights(kind, tolerance):
    checkpoint, settings, twin = weights_of(kind)
    linear = r".*\.layers\.\d+\.(self_attn|linear_attn|mlp)\.\w*proj\w*"
    adapter = write_adapter(twin, 1, lora_alpha=32, target_modules=linear)
    prompts = [write_gguf.PROMPT] * 2
    adapted, base = run_with_adapters(checkpoint, [adapter, None], prompts, **settings)
    assert distance(adapter, adapted) < tolerance
    assert distance(adapter, base) > 2 * tolerance


@pytest.mark.parametrize("method", ["eagle3", exhaustive("ngram"), exhaustive("draft_model")])
def test_drafts_are_verified_by_the_requests_own_adapter(method):
    if method == "ngram":
        model = tiny_model("llama", initializer_range=0.02)  # it soon repeats itself
        speculation = {"method": "ngram", "prompt_lookup_min": 1, "prompt_lookup_max": 3}
    elif method == "draft_model":
        model = tiny_model("llama")
        speculation = {"method": "draft_model", "model": model}
    else:
        head = drafters.tiny_eagle3()
        model, speculation = head.folder, head.speculation
    folders = three_adapters(model)
    settings = {"enable_lora": True, "max_loras": 3, "max_num_seqs": 8}
    with speculating_engine(model, speculation, **settings) as llm:
        adapters = [*map(named, folders), None]
        outputs = answer(llm, [SHORT] * 4 + PROMPTS[:4], adapters, greedy(24), preempt_at=(9,))
        drafted, accepted = (
            counter(llm, f"spec_decode_num_{kind}_tokens") for kind in ("draft", "accepted")
        )
    assert drafted > accepted > 0
    assert_follow([*folders, model], outputs)


@pytest.mark.parametrize(
    ("layout", "kv_heads"),
    [
        pytest.param(ranks(tensor=2, pipeline=2), 1, id="both, and a shared KV head"),
        exhaustive(ranks(tensor=2), 2, id="tensor"),
        exhaustive(ranks(pipeline=2), 2, id="pipeline"),
    ],
)
def test_ranks_share_out_each_adapter_and_agree_on_a_bad_one(layout, kv_heads):
    model = tiny_model("llama", num_key_value_heads=kv_heads)
    folders = three_adapters(model)
    # Only the first stage can see that the shape is wrong, and no stage has the third layer.
    stem = "base_model.model.model.layers.{}.self_attn.o_proj.lora_{}.weight"
    wide = altered(folders[0], {stem.format(0, "A"): torch.ones(16, 65)})
    beyond = altered(
        folders[0],
        {stem.format(2, "A"): torch.ones(16, 64), stem.format(2, "B"): torch.ones(64, 16)},
    )
    with small_engine(model, enable_lora=True, max_loras=2, **layout) as llm:
        changing = named(altered(folders[0]))
        assert llm.llm_engine.add_lora(changing)
        overwrite(changing.path, folders[1])
        adapters = [*map(named, folders), None, named(wide), named(beyond), changing]
        *outputs, too_wide, too_deep, changed = answer(llm, [*PROMPTS, SHORT], adapters)
        outputs += answer(llm, PROMPTS[:4], adapters, preempt_at=(5,))
    assert_follow([*folders, model], outputs)
    assert "the model's has [64, 64]" in failure_in(too_wide)
    assert "layers.2.self_attn.o_proj matches no linear layer" in failure_in(too_deep)
    assert "its files have changed" in failure_in(changed)


def test_latent_attention_and_shared_experts():
    model = tiny_model("deepseek-v3")
    base = true_model(model)
    sound = r".*\.(q_a_proj|q_b_proj|kv_a_proj_with_mqa|o_proj|shared_experts\.\w+_proj)"
    folders = [write_adapter(base, 1, target_modules=x) for x in (sound, r".*\.kv_b_proj")]
    output, failed = run_with_adapters(model, folders, PROMPTS[2:4])
    assert_follow(folders[:1], [output])
    assert "kv_b_proj cannot take an adapter, because the layer that owns" in failure_in(failed)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["qwen3.5", "qwen3-next", "phi3", "granite-hybrid"])
def test_fused_and_recurrent_layers_on_two_ranks(name):
    model = tiny_model(name)
    linear = r".*\.(self_attn|linear_attn|shared_expert|shared_mlp|mlp)\.\w*(proj|put_linear)\w*"
    folders = [write_adapter(true_model(model), 1, target_modules=linear)]
    if name == "granite-hybrid":
        folders.append(write_adapter(true_model(model), 2, target_modules=["in_proj"]))
    output, *failed = run_with_adapters(model, folders, PROMPTS[: len(folders)], **ranks(tensor=2))
    assert_follow(folders[:1], [output])
    assert all("needs --tensor-parallel-size 1" in failure_in(one) for one in failed)


@pytest.mark.exhaustive
def test_a_model_that_sees_images():
    import transformers as hf

    from tests.support.truth import ASSEMBLED
    from tests.support.vision import assert_true

    model = tiny_qwen_vl()
    base = hf.AutoModelForImageTextToText.from_pretrained(model, dtype=torch.float32)
    text = write_adapter(base, 1, target_modules=r".*language_model.*_proj")
    tower = write_adapter(base, 2, target_modules=r".*visual.*\.qkv")
    merged = altered(text)
    ASSEMBLED.pop(text).merge_and_unload().save_pretrained(merged)
    hf.AutoProcessor.from_pretrained(model).save_pretrained(merged)
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        Path(merged, name).unlink()
    question, images = "<|vision_start|><|image_pad|><|vision_end|>What is this?", [disc("red")]
    prompt = {"prompt": question, "multi_modal_data": {"image": images}}
    with engine(model, enable_lora=True, max_loras=2) as llm:
        adapters = [named(text), named(tower)]
        output, failed = llm.generate([prompt] * 2, greedy(), lora_request=adapters)
    assert_true(merged, [(question, images)], [output])
    assert "outside the language model" in failure_in(failed)
    defaults = {"enable_lora": True, "default_mm_loras": {"image": text}}
    assert "does not support --default-mm-loras" in refusal(model, engine, **defaults)


def test_target_modules_refuse_an_adapter_that_reaches_further():
    model = tiny_model("llama")
    everywhere, _, narrow = three_adapters(model)
    sibling = write_adapter(true_model(model), 4, target_modules=["k_proj"])
    output, *failed = run_with_adapters(
        model,
        [narrow, everywhere, sibling],
        [SHORT] * 3,
        lora_target_modules=["v_proj", "gate_up_proj"],
    )
    assert_follow([narrow], [output])
    assert all("--lora-target-modules leaves it out" in failure_in(one) for one in failed)
    message = refusal(model, enable_lora=True, lora_target_modules=["o_proj", "lm_head"])
    assert "--lora-target-modules names lm_head, but" in message


@pytest.mark.version_sensitive
def test_a_model_that_vllm_gives_no_adapters_is_refused():
    """Falcon reorders the rows of its queries, keys and values as it loads."""
    with (
        pytest.raises((UnsupportedError, ValueError), match="LoRA"),
        small_engine(tiny_model("falcon-alibi"), enable_lora=True),
    ):
        pass


def estimate(*flags):
    with inspect_in_process():
        return estimate_model(
            tiny_model("llama"), "float32", 256, ["--skip-tokenizer-init", *flags]
        )


def test_the_kv_cache_leaves_room_for_every_adapter():
    from safetensors.torch import load_file

    file = f"{three_adapters(tiny_model('llama'))[0]}/adapter_model.safetensors"
    one_adapter = sum(factor.nbytes for factor in load_file(file).values())
    flags = ["--enable-lora", "--max-loras=3", "--max-cpu-loras=50"]
    extra = estimate(*flags).demand.activations - estimate().demand.activations
    assert extra == (3 + 50 + 2) * one_adapter
    with pytest.raises(PluginError, match="memory"):
        estimate("--enable-lora", f"--max-cpu-loras={10**9}").cache_bytes()


@pytest.mark.parametrize(
    "flag",
    [
        "--lora-dtype=float16",
        "--fully-sharded-loras",
        "--enable-tower-connector-lora",
        "--enable-lora-embedding-modules",
        "--max-lora-cls-labels=3",
    ],
)
def test_refused_flags(flag):
    name = flag.partition("=")[0]
    with pytest.raises(PluginError, match=f"does not support {re.escape(name)}"):
        estimate("--enable-lora", flag)
