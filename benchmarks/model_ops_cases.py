"""The model op benchmark's cases and their inputs: bfloat16, at the shapes of real layers."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from benchmarks.comparison import ROTATED_BYTES

_CHECKED_TOKENS = 32


@dataclass(frozen=True)
class Case(ABC):
    requests: int
    new_tokens: int  # of each request; 1 is a decode, and more is a prefill
    exact: bool = False  # the same values, as float32

    @property
    @abstractmethod
    def read_bytes(self) -> float:
        """Of weights, states or cache, which must come from memory."""

    @property
    @abstractmethod
    def flops(self) -> float: ...

    @property
    def tokens(self) -> int:
        return self.requests * self.new_tokens

    @property
    def decodes(self) -> bool:
        return self.new_tokens == 1

    @property
    def copies(self) -> int:
        """Calls rotate through these, so that no cache holds what a model's other layers evict."""
        return math.ceil(ROTATED_BYTES / self.read_bytes) if self.decodes and not self.exact else 1

    def start_in_float32(self) -> Self:
        """The first few tokens. A random tensor's first rows do not depend on its length."""
        return replace(self, new_tokens=min(self.new_tokens, _CHECKED_TOKENS), exact=True)

    def random(self, seed: int, *shape: int, scale: float = 1.0) -> Tensor:
        values = torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * scale
        return values.bfloat16().float() if self.exact else values.bfloat16()

    def weight(self, seed: int, *shape: int) -> Tensor:
        return self.random(seed, *shape, scale=shape[-1] ** -0.5)

    def query_starts(self) -> Tensor:
        return torch.arange(self.requests + 1, dtype=torch.int32) * self.new_tokens

    def slots(self) -> list[Tensor]:
        """Each copy's slots. Slot 0 is nobody's."""
        slots = torch.arange(self.copies * self.requests, dtype=torch.int32) + 1
        return list(slots.split(self.requests))

    def states(self, *shape: int) -> Tensor:
        """Every slot starts from the same state, which is zeros for a prefill."""
        state = self.random(9, *shape, scale=0.1 if self.decodes else 0.0)
        return state.expand(self.copies * self.requests + 1, *shape)


@dataclass(frozen=True)
class Linears(Case):
    """By default, the four of one layer."""

    shapes: tuple[tuple[int, int], ...] = ((1600, 960), (960, 960), (5120, 960), (960, 2560))

    @property
    def read_bytes(self) -> float:
        return 2 * sum(map(math.prod, self.shapes))

    @property
    def flops(self) -> float:
        return self.tokens * self.read_bytes

    def inputs(self) -> tuple[list[Tensor], list[Tensor]]:
        """Each layer's rows, and each layer's weight."""
        rows = [self.random(0, self.tokens, inputs) for _, inputs in self.shapes]
        return rows, [self.weight(1, *shape) for shape in self.shapes]


@dataclass(frozen=True)
class Conv(Case):
    channels, width = 8192, 4

    @property
    def read_bytes(self) -> float:
        return 2 * self.channels * (self.tokens + self.requests * (self.width - 1))

    @property
    def flops(self) -> float:
        return 2 * self.tokens * self.channels * self.width

    def inputs(self) -> tuple[Tensor, Tensor, Tensor]:
        """x, the weight and the states."""
        x, weight = (
            self.random(0, self.tokens, self.channels),
            self.random(1, self.width, self.channels),
        )
        return x, weight, self.states(self.width - 1, self.channels)


@dataclass(frozen=True)
class Scan(Case):
    """The limits are out of reach: a decode also writes its states, and the sums use float32."""

    key_heads, heads, key_size, value_size, flops_per_cell = 0, 0, 0, 0, 0

    @property
    def read_bytes(self) -> float:
        return 4 * self.requests * self.heads * self.key_size * self.value_size

    @property
    def flops(self) -> float:
        return self.flops_per_cell * self.new_tokens * self.read_bytes / 4

    def inputs(self) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """The query, key, value, dt and beta."""
        keys, gates = (self.tokens, self.key_heads, self.key_size), (self.tokens, self.heads)
        value = self.random(2, *gates, self.value_size)
        return (
            self.random(0, *keys),
            self.random(1, *keys),
            value,
            self.random(3, *gates),
            self.random(4, *gates),
        )

    def decay(self) -> tuple[Tensor, Tensor]:
        """The rate, and the bias of dt."""
        return -torch.linspace(1, 8, self.heads), torch.full((self.heads,), -4.0)

    def matrices(self) -> Tensor:
        states = self.states(self.heads, self.key_size, self.value_size)
        return states[0].float().expand(states.shape)


class GatedDelta(Scan):
    key_heads, heads, key_size, value_size, flops_per_cell = 16, 32, 128, 128, 7


class Mamba2(Scan):
    key_heads, heads, key_size, value_size, flops_per_cell = 1, 48, 128, 64, 5


@dataclass(frozen=True)
class Mixture(Case):
    experts, choices, hidden, inner = 128, 8, 2048, 768

    @property
    def read_bytes(self) -> float:
        idle_share = (1 - self.choices / self.experts) ** self.tokens
        return self.experts * (1 - idle_share) * 2 * 3 * self.hidden * self.inner

    @property
    def flops(self) -> float:
        return 2 * self.tokens * self.choices * 3 * self.hidden * self.inner

    def inputs(self) -> tuple[Tensor, Tensor, Tensor]:
        """x, and the up and down weights."""
        x = self.random(0, self.tokens, self.hidden)
        return (
            x,
            self._matrices(2 * self.inner, self.hidden),
            self._matrices(self.hidden, self.inner),
        )

    def routes(self) -> list[tuple[Tensor, Tensor]]:
        """The chosen experts and their weights. Each call moves on to other experts."""
        scores = self.random(2, self.tokens, self.experts).float()
        top, chosen = scores.topk(self.choices)
        return [((chosen + shift) % self.experts, top.softmax(1)) for shift in range(self.experts)]

    def _matrices(self, outputs: int, inputs: int) -> Tensor:
        """Overlapping views, which are quick to draw. A contender copies them apart."""
        return self.weight(1, outputs + self.experts - 1, inputs).unfold(0, outputs, 1).mT


@dataclass(frozen=True)
class Latent(Case):
    """From the heads' queries to their outputs, so that a contender may expand the latents."""

    heads: int = 16
    cached_tokens: int = 0
    rank, rotary_size, head_size = 512, 64, 128
    size, scale = rank + rotary_size, (head_size + rotary_size) ** -0.5

    @property
    def seq_len(self) -> int:
        return self.cached_tokens + self.new_tokens

    @property
    def read_bytes(self) -> float:
        return 2 * self.requests * self.seq_len * self.size

    @property
    def flops(self) -> float:
        mean_keys = self.seq_len - (self.new_tokens - 1) / 2
        per_head = mean_keys * (self.size + self.rank) + 2 * self.rank * self.head_size
        return 2 * self.tokens * self.heads * per_head

    def inputs(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The queries, the latents that every request has, and their key and value weights."""
        query = self.random(0, self.tokens, self.heads, self.head_size + self.rotary_size)
        keys, values = (self.weight(seed, self.heads, self.head_size, self.rank) for seed in (2, 3))
        return query, self.random(1, self.seq_len, self.size), keys, values

    def block_tables(self, block_size: int) -> Tensor:
        """[copies, requests, blocks], shuffled."""
        blocks = self.copies * self.requests * math.ceil(self.seq_len / block_size)
        return torch.randperm(blocks, dtype=torch.int32).view(self.copies, self.requests, -1)


CASES: dict[str, Case] = {
    "SmolLM2-360M linears, decode 1": Linears(1, 1),
    "SmolLM2-360M linears, decode 16": Linears(16, 1),
    "SmolLM2-360M linears, prefill 2048": Linears(1, 2048),
    "SmolLM2-360M output head, decode 1": Linears(1, 1, shapes=((49152, 960),)),
    "Qwen3.5 conv1d, decode 16": Conv(16, 1),
    "Qwen3.5 conv1d, prefill 2048": Conv(1, 2048),
    "Qwen3.5 delta rule, decode 1": GatedDelta(1, 1),
    "Qwen3.5 delta rule, decode 16": GatedDelta(16, 1),
    "Qwen3.5 delta rule, prefill 2048": GatedDelta(1, 2048),
    "Granite 4 Mamba2, decode 1": Mamba2(1, 1),
    "Granite 4 Mamba2, decode 16": Mamba2(16, 1),
    "Granite 4 Mamba2, prefill 2048": Mamba2(1, 2048),
    "Qwen3-30B experts, decode 1": Mixture(1, 1),
    "Qwen3-30B experts, prefill 512": Mixture(1, 512),
    "DeepSeek MLA, 16 heads, decode 16 x 1024": Latent(16, 1, cached_tokens=1023),
    "DeepSeek MLA, 128 heads, decode 1 x 4096": Latent(1, 1, heads=128, cached_tokens=4095),
    "DeepSeek MLA, 16 heads, prefill 1024": Latent(1, 1024),
}
