"""LoRA adapters that peft writes, and peft's own results as the truth for them."""

import copy
import json
import shutil
import tempfile
from functools import cache
from itertools import count, cycle
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file, save_file

from tests.support.engine import chosen_logprobs, greedy
from tests.support.scenarios import small_engine
from tests.support.tiny_models import model_folder
from tests.support.truth import ASSEMBLED, assert_matches_transformers, true_logprobs, true_model

WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"
_NUMBERS = count(1)


def new_folder():
    return Path(tempfile.mkdtemp(dir=model_folder("adapters")))


def write_adapter(base, seed, **settings):
    """`base` is a model of transformers. The folder that is returned also names the truth."""
    import peft

    torch.manual_seed(seed)
    defaults = {"r": 8, "lora_alpha": 12, "target_modules": "all-linear"}
    # Without an initialisation B is random too, as if it had been trained.
    config = peft.LoraConfig(init_lora_weights=False, **{**defaults, **settings})
    folder, own = new_folder(), copy.deepcopy(base)
    # For some types of model, peft would extend the adapter to experts of the same names.
    with mock.patch.object(own.config, "model_type", "plain"):
        adapted = peft.get_peft_model(own, config).eval()
    adapted.save_pretrained(folder, save_embedding_layers=False)
    ASSEMBLED[str(folder)] = adapted
    return str(folder)


@cache
def three_adapters(model):
    """They differ in their ranks, their scales and the layers that they change."""
    base = true_model(model)
    patterns = {
        "rank_pattern": {"k_proj": 3, r"1\.mlp\.up_proj": 1},
        "alpha_pattern": {"o_proj": 2},
    }
    return (
        write_adapter(base, 1, r=16, lora_alpha=24),
        write_adapter(base, 2, r=5, lora_alpha=4, use_rslora=True, **patterns),
        write_adapter(base, 3, target_modules=["v_proj", "up_proj"], layers_to_transform=[1]),
    )


def altered(source, tensors=None, **fields):
    """A copy with other tensors or config fields. A tensor of None is left out."""
    folder = shutil.copytree(source, new_folder(), dirs_exist_ok=True)
    changed = load_file(Path(source, WEIGHTS)) | (tensors or {})
    save_file({name: x for name, x in changed.items() if x is not None}, folder / WEIGHTS)
    (folder / CONFIG).write_text(json.dumps(json.loads((folder / CONFIG).read_text()) | fields))
    return str(folder)


def overwrite(folder, source):
    shutil.copytree(source, folder, dirs_exist_ok=True)


def named(folder, **settings):
    """A `LoRARequest` that no engine has seen."""
    from vllm.lora.request import LoRARequest

    number = next(_NUMBERS)
    return LoRARequest(f"adapter-{number}", number, str(folder), **settings)


def submit(llm, prompt, adapter, params=None):
    """Returns the request's id."""
    name = str(next(_NUMBERS))
    prompt = {"prompt_token_ids": prompt}
    llm.llm_engine.add_request(name, prompt, params or greedy(), lora_request=adapter)
    return name


def finish(llm, names, preempt_at=()):
    """The outputs of these requests. All running requests are preempted at the given steps."""
    core, finished = llm.llm_engine, {}
    for step in range(2000):
        if not core.has_unfinished_requests():
            return [finished[name] for name in names]
        if step in preempt_at:
            core.reset_prefix_cache(reset_running_requests=True)
        finished |= {out.request_id: out for out in core.step() if out.finished}
    raise AssertionError("the requests did not finish")


def answer(llm, prompts, adapters, params=None, preempt_at=()):
    """The prompts take the adapters in turn. None stands for the base model."""
    pairs = zip(prompts, cycle(adapters), strict=False)
    return finish(llm, [submit(llm, *pair, params) for pair in pairs], preempt_at)


def bits(output):
    return list(output.outputs[0].token_ids), chosen_logprobs(output.outputs[0])


def assert_follow(truths, outputs, tolerance=1e-3):
    """The outputs match the models or adapters in `truths`, in turn."""
    assert len(outputs) >= len(truths)
    for output, truth in zip(outputs, cycle(truths), strict=False):
        assert output.outputs[0].finish_reason == "length", output.outputs[0].stop_reason
        assert_matches_transformers(str(truth), [output], tolerance)


def distance(truth, output):
    """The largest error in the logprobs of an answer's tokens."""
    prompt, (tokens, scores) = output.prompt_token_ids, bits(output)
    rows = true_logprobs(str(truth), [*prompt, *tokens])[len(prompt) - 1 : -1]
    return (rows[range(len(tokens)), tokens] - torch.tensor(scores)).abs().max().item()


def failure_in(output):
    """Why a request has failed. It must not have had a single token."""
    completion = output.outputs[0]
    assert (completion.finish_reason, list(completion.token_ids)) == ("error", [])
    return completion.stop_reason


def run_with_adapters(model, folders, prompts, params=None, **settings):
    """From a new engine, on whichever device this process has."""
    with small_engine(model, enable_lora=True, **{"max_loras": 3, **settings}) as llm:
        return answer(llm, prompts, [folder and named(folder) for folder in folders], params)
