"""Copies of checkpoints with a fault put in, and the errors that they start with."""

import json
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from backend_plugin.core.errors import PluginError
from tests.support.engine import runner_of
from tests.support.scenarios import small_engine
from tests.support.tiny_models import COMMON, model_folder


def tiny_model_for_one_test(model_type, **changes):
    """vLLM's Transformers backend may alter the type's classes for the rest of the process."""
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **{**COMMON, **changes})
    AutoModelForCausalLM.from_config(config).save_pretrained(folder := model_folder(model_type))
    return str(folder)


def read_tensors(folder):
    return {name: x.clone() for name, x in load_file(Path(folder, "model.safetensors")).items()}


def write_tensors(folder, tensors):
    """A tensor of None is left out."""
    kept = {name: x.contiguous() for name, x in tensors.items() if x is not None}
    save_file(kept, Path(folder, "model.safetensors"), {"format": "pt"})


def edited(source, tensors=None, quantization=None, **fields):
    """A copy with other tensors, quantization fields or config fields."""
    folder = Path(tempfile.mkdtemp(dir=model_folder("edited")))
    shutil.copytree(source, folder, dirs_exist_ok=True)
    write_tensors(folder, {**read_tensors(source), **(tensors or {})})
    config = {**json.loads((folder / "config.json").read_text()), **fields}
    if quantization:
        config["quantization_config"] = {**config.get("quantization_config", {}), **quantization}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def doubled(tensor, dim):
    return torch.cat([tensor, tensor], dim)


def halved(tensor, dim):
    return tensor.narrow(dim, 0, tensor.shape[dim] // 2)


def refusal(model, start=small_engine, **settings):
    with pytest.raises(PluginError) as raised, start(model, **settings):
        pass
    return str(raised.value)


@contextmanager
def reloading(source, **settings):
    """A function from changed tensors to their refusal, or None. It is quicker than an engine."""
    from vllm.config import set_current_vllm_config
    from vllm.distributed import get_world_group

    from backend_plugin.host.model.loading import load_model

    folder, sound = edited(source), read_tensors(source)
    with small_engine(folder, **settings) as llm:
        runner = runner_of(llm)
        config = runner.config

        def load(changes):
            write_tensors(folder, {**sound, **changes})
            config.compilation_config.static_forward_context.clear()
            try:
                with set_current_vllm_config(config):
                    load_model(config, config.model_config, runner.device, get_world_group())
            except PluginError as error:
                return str(error)
            return None

        yield load
