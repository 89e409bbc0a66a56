"""The attention benchmark's cases: bfloat16, at the shape of Llama 3 8B."""

from dataclasses import dataclass

HEADS, KV_HEADS, HEAD_SIZE = 32, 8, 128


@dataclass(frozen=True)
class Case:
    requests: int
    new_tokens: int
    seq_len: int  # with the new tokens

    @property
    def read_bytes(self) -> int:
        return self.requests * self.seq_len * KV_HEADS * 2 * HEAD_SIZE * 2

    @property
    def flops(self) -> float:
        mean_keys = self.seq_len - (self.new_tokens - 1) / 2
        return 4 * self.requests * self.new_tokens * mean_keys * HEADS * HEAD_SIZE


CASES = {
    "Decode, 1 x 8192": Case(1, 1, 8192),
    "Decode, 16 x 2048": Case(16, 1, 2048),
    "Verify, 8 x 5 on 2048": Case(8, 5, 2048),
    "Chunk, 512 on 4096": Case(1, 512, 4096 + 512),
    "Prefill, 2048": Case(1, 2048, 2048),
}
