"""LoRA adapters against peft, on one engine that has fewer slots than the tests have adapters."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import pytest
import torch

from backend_plugin.core.errors import UnsupportedError
from tests.support.adapters import (
    CONFIG,
    WEIGHTS,
    altered,
    answer,
    assert_follow,
    distance,
    failure_in,
    finish,
    named,
    new_folder,
    overwrite,
    submit,
    three_adapters,
    write_adapter,
)
from tests.support.engine import counter, greedy, runner_of
from tests.support.patches import forced
from tests.support.scenarios import PROMPTS, small_engine
from tests.support.tiny_models import tiny_model
from tests.support.truth import true_model

LAYER = "base_model.model.model.layers.1."
A, B = (f"{LAYER}self_attn.k_proj.lora_{side}.weight" for side in "AB")
LONG, SHORT = PROMPTS[2], PROMPTS[1]


@pytest.fixture(scope="module")
def model():
    return tiny_model("llama")


@pytest.fixture(scope="module")
def folders(model):
    return three_adapters(model)


@pytest.fixture(scope="module")
def llm(model):
    with small_engine(model, enable_lora=True, max_loras=2) as llm:
        yield llm


def reloaded(adapter, path=None):
    return type(adapter)(adapter.name, adapter.adapter_id, path or adapter.path, load_inplace=True)


def push_out_the_others(llm, folders):
    answer(llm, [SHORT] * 2, [named(folders[2]), named(folders[2])], greedy(1))


def run_steps(llm, count):
    for _ in range(count):
        assert not any(out.finished for out in llm.llm_engine.step())


@pytest.mark.version_sensitive
def test_adapters_and_the_base_model_share_a_batch(llm, model, folders):
    """Three adapters take turns in two slots, with replay, prefix hits and preemption."""
    truths, adapters = [*folders, model], [*map(named, folders), None]
    prompts, params = [LONG] * 4 + PROMPTS, greedy(20, logprobs=3)
    first = answer(llm, prompts, adapters, params)
    again = answer(llm, prompts, adapters, params)
    preempted = answer(llm, prompts, adapters, params, preempt_at=(2, 12, 30))
    for outputs in (first, again, preempted):
        assert_follow(truths, outputs)
    assert [out.num_cached_tokens for out in first[:3] + again[:3]] == [0] * 3 + [64] * 3
    assert min(distance(model, out) for out in first[:3]) > 0.05
    assert runner_of(llm).calls.checked > 20
    assert counter(llm, "num_preemptions") > 2


def test_one_recording_serves_whichever_adapter_has_the_slot(llm, model, folders):
    calls = runner_of(llm).calls
    for _ in range(4):  # enough for the prompt to be recorded too
        answer(llm, [SHORT], [named(folders[0])])
    for truth in (*folders, *folders):
        before = calls.checked
        assert_follow([truth], answer(llm, [SHORT], [named(truth)], greedy(12, prompt_logprobs=1)))
        assert calls.checked - before == 12


@pytest.mark.version_sensitive
@pytest.mark.parametrize("same_path", [True, False], ids=["same path", "new path"])
def test_a_request_keeps_its_weights_when_the_adapter_is_reloaded(llm, folders, same_path):
    core, adapter = llm.llm_engine, named(altered(folders[0]))
    running = submit(llm, LONG, adapter, greedy(40))
    run_steps(llm, 6)
    overwrite(adapter.path, folders[1])
    update = reloaded(adapter, None if same_path else folders[1])
    assert core.add_lora(update)
    update.load_inplace = False
    later = submit(llm, LONG, update, greedy(40))
    old, new = finish(llm, [running, later])
    assert_follow(folders[:2], [old, new])
    assert new.num_cached_tokens == 0


def test_a_queued_request_gets_the_weights_that_replace_its_adapters_files(llm, folders):
    adapter = named(altered(folders[0]))
    queued = submit(llm, LONG, adapter)
    overwrite(adapter.path, folders[1])
    assert llm.llm_engine.add_lora(reloaded(adapter))
    assert_follow(folders[1:2], finish(llm, [queued]))


def test_a_preempted_request_outlives_its_adapter_and_the_files(llm, folders):
    core, adapter = llm.llm_engine, named(altered(folders[0]))
    names = [submit(llm, LONG, adapter, greedy(30))]
    run_steps(llm, 6)
    assert core.remove_lora(adapter.adapter_id)
    shutil.rmtree(adapter.path)
    names += [submit(llm, SHORT, named(folder)) for folder in folders[1:]]
    assert_follow(folders, finish(llm, names, preempt_at=(0, 3, 20)))
    assert "No adapter found" in failure_in(*answer(llm, [LONG], [adapter]))


def test_a_name_that_is_used_again_hits_the_prefix_cache_only_with_the_same_weights(llm, folders):
    core, adapter = llm.llm_engine, named(altered(folders[0]))
    answer(llm, [LONG], [adapter])
    assert answer(llm, [LONG], [reloaded(adapter)])[0].num_cached_tokens == 64
    assert adapter.adapter_id in core.list_loras()
    assert core.remove_lora(adapter.adapter_id)
    assert adapter.adapter_id not in core.list_loras()
    assert not core.remove_lora(adapter.adapter_id)
    overwrite(adapter.path, folders[1])
    assert_follow(folders[1:2], answer(llm, [LONG], [adapter]))


def test_files_that_change_without_a_reload_are_never_served(llm, folders):
    adapter = named(altered(folders[0]))
    assert llm.llm_engine.add_lora(adapter)
    kept = shutil.copytree(adapter.path, new_folder(), dirs_exist_ok=True)
    overwrite(adapter.path, folders[1])
    assert_follow(folders[:1], answer(llm, [SHORT], [adapter]))
    push_out_the_others(llm, folders)
    for output in answer(llm, [LONG] * 3, [adapter]):
        assert "its files have changed since it was loaded" in failure_in(output)
    # The failed requests ran on the base model for one step, and their blocks were cached.
    overwrite(adapter.path, kept)
    assert_follow(folders[:1], answer(llm, [LONG], [adapter]))


def test_pinned_adapters_are_never_read_again_and_block_no_other(llm, folders):
    core, adapters = llm.llm_engine, [named(altered(folder)) for folder in folders]
    for adapter in adapters:
        core.add_lora(adapter)
    for adapter in adapters[:2]:
        assert core.pin_lora(adapter.adapter_id)
    with pytest.raises(ValueError, match="raise --max-cpu-loras"):
        core.pin_lora(adapters[2].adapter_id)
    with pytest.raises(ValueError, match="No LoRA adapter with the id 999999"):
        core.pin_lora(999999)
    overwrite(adapters[0].path, folders[2])
    core.add_lora(reloaded(adapters[0]))
    for adapter in adapters[:2]:
        shutil.rmtree(adapter.path)
    push_out_the_others(llm, folders)
    assert_follow([folders[2], *folders[1:]], answer(llm, [SHORT] * 3, adapters))
    for adapter in adapters:
        core.remove_lora(adapter.adapter_id)


def test_an_adapter_in_torchs_own_format_and_one_with_fused_names(llm, folders):
    from safetensors.torch import load_file

    pickled = Path(altered(folders[0]))
    tensors = load_file(pickled / WEIGHTS)
    torch.save(tensors, pickled / "adapter_model.bin")
    (pickled / WEIGHTS).unlink()
    # Stacked factors with a block-diagonal B are the same change to the fused matrix.
    source = write_adapter(true_model(tiny_model("llama")), 4, r=4, lora_alpha=4)
    tensors, stem = load_file(Path(source, WEIGHTS)), f"{LAYER}self_attn."
    a, b = ([f"{stem}{x}_proj.lora_{side}.weight" for x in "qkv"] for side in "AB")
    stacked = {
        f"{stem}qkv_proj.lora_A.weight": torch.cat([tensors[name] for name in a]),
        f"{stem}qkv_proj.lora_B.weight": torch.block_diag(*(tensors[name] for name in b)),
    }
    patterns = dict.fromkeys(["rank_pattern", "alpha_pattern"], {"qkv_proj": 12})  # noqa: RUF024
    fused = altered(source, stacked | dict.fromkeys(a + b), **patterns)
    twice = altered(source, stacked, **patterns)
    *outputs, failed = answer(llm, [SHORT] * 3, map(named, [pickled, fused, twice]))
    assert_follow([folders[0], source], outputs)
    assert "not its only module for model.layers.1.self_attn.qkv_proj" in failure_in(failed)


def with_file(name, change):
    def make(source):
        file = Path(altered(source), name)
        content = change(Path(source, CONFIG if name == CONFIG else WEIGHTS).read_bytes())
        if name != CONFIG:
            file.with_name(WEIGHTS).unlink()
        if content is None:
            file.unlink(missing_ok=True)
        else:
            file.write_bytes(content)
        return file.parent

    return make


@dataclass
class NoTensor:
    pass


def with_pickled_object(source):
    folder = with_file(WEIGHTS, lambda _: None)(source)
    torch.save({A: NoTensor()}, folder / "adapter_model.pt")
    return folder


def with_tensors(tensors, **fields):
    return lambda source: altered(source, tensors, **fields)


def with_module(module, inputs=64, outputs=64):
    shapes = {"A": (16, inputs), "B": (outputs, 16)}
    return with_tensors({f"{module}.lora_{x}.weight": torch.ones(shapes[x]) for x in "AB"})


def from_peft(**settings):
    return lambda _: write_adapter(true_model(tiny_model("llama")), 0, **settings)


# How to make each from a sound adapter of rank 16, and what its message must say.
FAULTS = {
    "no folder": (lambda source: f"{source}/gone", "No adapter found for"),
    "no config": (with_file(CONFIG, lambda _: None), "no adapter_config.json"),
    "cut config": (with_file(CONFIG, lambda text: text[:50]), "adapter_config.json is not valid"),
    "no weights": (with_file(WEIGHTS, lambda _: None), "has no adapter_model.safetensors"),
    "cut weights": (with_file(WEIGHTS, lambda data: data[:-9]), "is truncated or damaged"),
    "no tensors": (with_file(WEIGHTS, lambda _: b"\2\0\0\0\0\0\0\0{}"), "holds no tensors"),
    "an object": (with_pickled_object, "holds something other than tensors"),
    "rank 0": (with_tensors({}, r=0), "$.r"),
    "other rank": (with_tensors({}, r=8), "gives it rank 8"),
    "high rank": (from_peft(r=17), "has rank 17, and --max-lora-rank is 16"),
    "high pattern": (from_peft(rank_pattern={"o_proj": 32}), "o_proj has rank 32"),
    "bad pattern": (with_tensors({}, alpha_pattern={"(": 1}), "pattern '(' is not valid"),
    "half a pair": (with_tensors({B: None}), "k_proj has only its lora_A"),
    "inputs": (with_tensors({A: torch.ones(16, 65)}), "[32, 65], but the model's has [32, 64]"),
    "outputs": (with_tensors({B: torch.ones(16, 16)}), "[16, 64], but the model's has [32, 64]"),
    "integers": (with_tensors({A: torch.ones(16, 64).int()}), "not floats"),
    "NaN": (with_tensors({B: torch.full((32, 16), torch.nan)}), "k_proj hold NaN"),
    "scale": (with_tensors({}, lora_alpha=1e300), "too large for torch.float32"),
    "two names": (with_module("model.layers.0.self_attn.o_proj"), "two lora_A weights"),
    "a third layer": (with_module("model.layers.2.self_attn.o_proj"), "matches no linear layer"),
    "a norm": (with_module("model.norm"), "model.norm matches no linear layer"),
    "experts": (with_module("model.layers.0.mlp.experts.0.up_proj"), "it changes experts"),
    "stray tensor": (with_tensors({"model.norm.weight": torch.ones(64)}), "model.norm.weight is"),
    "embedding": (from_peft(target_modules=["embed_tokens"]), "it changes an embedding"),
    "head": (from_peft(target_modules=["lm_head"]), "it changes the output head"),
    "DoRA": (from_peft(use_dora=True), "DoRA (use_dora)"),
    "saved modules": (from_peft(modules_to_save=["norm"]), "(modules_to_save)"),
    "tokens": (from_peft(trainable_token_indices=[3]), "(trainable_token_indices)"),
    "biases": (with_tensors({}, bias="all"), "trains the model's biases"),
    "own biases": (with_tensors({}, lora_bias=True), "(lora_bias)"),
    "PiSSA": (with_tensors({}, init_lora_weights="pissa"), "init_lora_weights is 'pissa'"),
    "IA3": (with_tensors({}, peft_type="IA3"), "peft_type is IA3"),
    "new setting": (with_tensors({}, use_tomorrow=True), "the setting use_tomorrow"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_adapter_fails_only_its_own_request_and_names_the_cause(llm, model, folders, fault):
    make, cause = FAULTS[fault]
    bad = named(make(folders[0]))
    failed, *others = answer(llm, [SHORT] * 3, [bad, named(folders[1]), None], greedy(2))
    assert f"'{bad.name}' cannot be used" in failure_in(failed)
    assert cause in failure_in(failed)
    assert_follow([folders[1], model], others)
    assert bad.adapter_id not in llm.llm_engine.list_loras()


def test_a_failed_reload_leaves_the_earlier_weights(llm, folders):
    core, adapter = llm.llm_engine, named(altered(folders[0]))
    core.add_lora(adapter)
    Path(adapter.path, WEIGHTS).write_bytes(b"")
    with pytest.raises(ValueError, match="truncated or damaged"):
        core.add_lora(reloaded(adapter))
    assert_follow(folders[:1], answer(llm, [SHORT], [adapter]))


def test_a_file_that_would_not_fit_in_memory_is_not_read(llm, folders):
    memory = mock.patch(
        "psutil.virtual_memory", return_value=mock.Mock(total=2**34, available=9999)
    )
    with memory, pytest.raises(ValueError, match=f"{WEIGHTS} has .* too much to read"):
        llm.llm_engine.add_lora(named(folders[0]))


def test_adapters_need_their_patch(llm, folders):
    with forced("versioned_adapters", False), pytest.raises(UnsupportedError, match="LoRA"):
        llm.llm_engine.add_lora(named(folders[0]))
