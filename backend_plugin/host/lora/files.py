"""Reads the folder of an adapter, as peft saves it."""

import hashlib
import io
import pickle
import re
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor
from vllm.exceptions import LoRAAdapterNotFoundError
from vllm.lora.request import LoRARequest
from vllm.lora.utils import get_adapter_absolute_path

from backend_plugin.core.low_rank import Factors
from backend_plugin.core.memory import format_bytes
from backend_plugin.host.lora.peft_config import PeftConfig, parse_peft_config
from backend_plugin.host.lora.version import AdapterError
from backend_plugin.system.machine import Machine

_CONFIG = "adapter_config.json"
_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin", "adapter_model.pt")
_FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
_REFUSED_PLACES = {
    "an embedding": re.compile(r"lora_embedding_|(^|\.)embed_tokens\."),
    "the output head": re.compile(r"(^|\.)lm_head\."),
    "experts": re.compile(r"\.experts\."),
}
# While it is read, a file is in memory as bytes, as tensors, and in the model's dtype.
_FILE_COPIES = 3


@dataclass(frozen=True)
class AdapterFiles:
    digest: str
    factors: dict[str, Factors]  # by the module's name in transformers


def read_files(adapter: LoRARequest, max_rank: int, dtype: torch.dtype) -> AdapterFiles:
    """Each file is read once and never mapped, so the digest is that of the weights returned."""
    folder = Path(get_adapter_absolute_path(adapter.lora_path))
    if not (folder / _CONFIG).is_file():
        # The API server looks for vLLM's own words, to answer with status 404.
        missing = LoRAAdapterNotFoundError(adapter.lora_name, adapter.lora_path)
        raise AdapterError(f"there is no {_CONFIG}. {missing}")
    text = _read_bytes(folder / _CONFIG)
    config = parse_peft_config(text)
    file = next((folder / name for name in _WEIGHTS if (folder / name).is_file()), None)
    if file is None:
        raise AdapterError(f"{folder} has no {_WEIGHTS[0]}.")
    weights_digest, tensors = _read_tensors(file)
    digest = hashlib.sha256(weights_digest + text).hexdigest()
    return AdapterFiles(digest, _pair_up(tensors, config, max_rank, dtype))


def _read_bytes(file: Path) -> bytes:
    size, free = file.stat().st_size, Machine().memory().free
    if size * _FILE_COPIES > free:
        raise AdapterError(
            f"{file.name} has {format_bytes(size)}, which is too much to read with "
            f"{format_bytes(free)} of memory free."
        )
    return file.read_bytes()


def _read_tensors(file: Path) -> tuple[bytes, dict[str, Tensor]]:
    content = _read_bytes(file)
    try:
        if file.suffix == ".safetensors":
            tensors = safetensors.torch.load(content)
        else:
            tensors = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        tensors = None  # torch's own message would advise running the file's code
    except Exception as error:
        raise AdapterError(f"{file.name} is truncated or damaged: {error}") from None
    if not isinstance(tensors, dict) or not all(isinstance(x, Tensor) for x in tensors.values()):
        raise AdapterError(f"{file.name} holds something other than tensors.")
    if not tensors:
        raise AdapterError(f"{file.name} holds no tensors.")
    return hashlib.sha256(content).digest(), tensors


def _pair_up(
    tensors: dict[str, Tensor], config: PeftConfig, max_rank: int, dtype: torch.dtype
) -> dict[str, Factors]:
    modules: dict[str, dict[str, Tensor]] = {}
    for name in sorted(tensors):
        for place, pattern in _REFUSED_PLACES.items():
            if pattern.search(name):
                raise AdapterError(
                    f"it changes {place} ({name}), which is not supported. Train it without "
                    "that, or merge it into the model with peft."
                )
        if not (match := _FACTOR.fullmatch(name)):
            raise AdapterError(f"its tensor {name} is neither a lora_A nor a lora_B weight.")
        module, side = match.groups()
        if side in modules.setdefault(module, {}):
            raise AdapterError(f"it has two lora_{side} weights for {module}.")
        modules[module][side] = tensors.pop(name)
    return {name: _factors(name, modules.pop(name), config, max_rank, dtype) for name in [*modules]}


def _factors(
    module: str, sides: dict[str, Tensor], config: PeftConfig, max_rank: int, dtype: torch.dtype
) -> Factors:
    if len(sides) == 1:
        raise AdapterError(f"{module} has only its lora_{min(sides)} weight.")
    a, b, rank = sides["A"], sides["B"], config.rank_of(module)
    if not (a.is_floating_point() and b.is_floating_point()):
        raise AdapterError(f"the weights of {module} are {a.dtype} and {b.dtype}, not floats.")
    if a.dim() != 2 or b.dim() != 2 or (len(a), b.shape[1]) != (rank, rank):
        raise AdapterError(
            f"the weights of {module} have the shapes {list(a.shape)} and {list(b.shape)}, but "
            f"{_CONFIG} gives it rank {rank}."
        )
    if rank > max_rank:
        raise AdapterError(
            f"{module} has rank {rank}, and --max-lora-rank is {max_rank}. Raise that flag."
        )
    factors = Factors(
        a.detach().to(dtype), (b.detach().float() * config.scale_of(module)).to(dtype)
    )
    if not all(factor.isfinite().all() for factor in factors):
        raise AdapterError(f"the weights of {module} hold NaN, or values too large for {dtype}.")
    return factors
