"""The models, and the work that engines are timed on."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from huggingface_hub import snapshot_download


@dataclass(frozen=True)
class Work:
    requests: int
    prompt: int
    output: int
    sampled: bool = False

    @property
    def is_decode(self) -> bool:
        """Then the prompt's time is left out."""
        return self.requests == 1 and self.output > 1

    @property
    def repeats(self) -> int:
        """A decode is over before the machine's noise evens out, so it gets more rounds."""
        return 3 if self.is_decode else 1

    def speed(self, first_token: float, last_token: float) -> float:
        """Tokens per second, given the seconds to each."""
        if self.is_decode:
            return (self.output - 1) / (last_token - first_token)
        return self.requests * (self.output if self.output > 1 else self.prompt) / last_token


DECODE = Work(1, 16, 64)
PREFILL = Work(1, 2048, 1)
SHORT_PREFILL = Work(1, 512, 1)
BATCH = Work(16, 256, 64)
SAMPLED_BATCH = Work(16, 256, 64, sampled=True)
LONG_DECODE = Work(1, 4096, 64)


@cache
def model_folder(size: str) -> Path:
    """`size` is 135M, 360M or 1.7B."""
    name = f"HuggingFaceTB/SmolLM2-{size}-Instruct"
    return Path(snapshot_download(name, allow_patterns=["*.json", "*.safetensors", "merges.txt"]))


def kept(path: Path, write: Callable[[Path], None]) -> Path:
    """A file or a folder that only the first run has to write."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_name(f"{path.name}.partial")
        write(unfinished)
        unfinished.rename(path)
    return path


def weight_bytes(size: str) -> int:
    return sum(file.stat().st_size for file in model_folder(size).glob("*.safetensors"))


def cache_bytes_per_token(folder: Path) -> int:
    config = json.loads((folder / "config.json").read_text())
    head_size = config.get("head_dim", config["hidden_size"] // config["num_attention_heads"])
    return 2 * 2 * config["num_hidden_layers"] * config["num_key_value_heads"] * head_size
