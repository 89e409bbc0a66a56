"""Which rank holds which heads, and so who sends what to whom.

A layer's cache is cut into sections, each of which tensor parallelism shards by head. Attention has
one or two sections. A recurrent layer has one for its state, and one for each group of channels
that its convolution shards separately.

A section is a list of rows. For attention, a row is one tile of tokens. A recurrent layer has a
single row, which is its state. Rows are numbered by their position in the prompt and not by block,
so the two instances may have different block sizes.
"""

from collections.abc import Sequence
from itertools import groupby
from typing import Annotated

import msgspec

from backend_plugin.transfer.channel import Address, Message, TransferError

# The most that one write moves, and so the size of a staging buffer.
PIECE_BYTES = 4 * 2**20
# A decode rank opens a connection to each prefill rank, so their number is limited.
MAX_RANKS = 1024

Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
Positive = Annotated[int, msgspec.Meta(ge=1, lt=2**31)]


class Section(msgspec.Struct, frozen=True, array_like=True):
    total_heads: Positive
    first_head: Count
    heads: Positive
    head_bytes: Positive  # in one row

    @classmethod
    def of_rank(cls, total_heads: int, head_bytes: int, rank: int, ranks: int) -> "Section":
        """With more ranks than heads, neighbouring ranks hold copies of one."""
        heads = max(1, total_heads // ranks)
        return cls(total_heads, rank * total_heads // ranks, heads, head_bytes)

    def holds(self, first_head: int, heads: int = 1) -> bool:
        return self.first_head <= first_head <= self.first_head + self.heads - heads


class LayerShard(msgspec.Struct, frozen=True, array_like=True):
    sections: tuple[Section, ...]
    row_tokens: Count  # 0 for a recurrent layer
    block_size: Positive
    slides: bool  # whether blocks behind a sliding window are freed

    def rows(self, tokens: int) -> int:
        return -(-tokens // self.row_tokens) if self.row_tokens else 1

    def place(self, row: int, tokens: int) -> tuple[int, int]:
        """A row's column in the block table, and its index in that block."""
        if not self.row_tokens:
            return (tokens - 1) // self.block_size, 0
        return divmod(row, self.block_size // self.row_tokens)


class RankLayout(msgspec.Struct, frozen=True):
    model: str
    facts: dict[str, str]  # what both sides must agree on, such as the dtype
    weight_marks: dict[str, int]  # a checksum of each weight's first elements, on TP rank 0
    layers: dict[str, LayerShard]


class Describe(Message, frozen=True):
    pass


class Description(Message, frozen=True):
    """The ranks of a prefill instance: where each accepts a Pull, and what it holds."""

    ranks: Annotated[
        list[tuple[Address, RankLayout]], msgspec.Meta(min_length=1, max_length=MAX_RANKS)
    ]


class Share(msgspec.Struct, frozen=True, array_like=True):
    """Consecutive heads of one section, which one prefill rank sends to one decode rank."""

    layer: str
    section: Count
    first_head: Count
    heads: Positive


def require_compatible(decoder: RankLayout, prefiller: Sequence[RankLayout]) -> None:
    models = f"the prefiller runs {prefiller[0].model} and the decoder {decoder.model}"
    for rank in prefiller:
        for fact, own in decoder.facts.items():
            if (other := rank.facts.get(fact)) != own:
                raise TransferError(
                    f"the {fact} is {other} on the prefiller and {own} on the decoder ({models})"
                )
        for name, mark in decoder.weight_marks.items():
            if rank.weight_marks.get(name, mark) != mark:
                raise TransferError(f"{models}, and their weights differ in {name}")
    for name, shard in decoder.layers.items():
        other_shards = [rank.layers[name] for rank in prefiller if name in rank.layers]
        if not other_shards:
            raise TransferError(
                f"the prefiller has no {name} ({models}). A decoder's drafter needs the same "
                "--speculative-config on the prefiller"
            )
        for other_shard in other_shards:
            _require_same_cache(name, other_shard, shard, models)


def _require_same_cache(name: str, other: LayerShard, own: LayerShard, models: str) -> None:
    def shape(shard: LayerShard) -> str:
        return ", ".join(f"{s.total_heads} heads of {s.head_bytes} bytes" for s in shard.sections)

    if (shape(other), other.row_tokens) != (shape(own), own.row_tokens):
        raise TransferError(
            f"{name} has {shape(other)} on the prefiller and {shape(own)} on the decoder ({models})"
        )
    # The decode instance keeps whole blocks in its prefix cache, so it needs all of the first block
    # in its window. The prefill instance must not have freed a part of that block.
    if other.slides and (not own.slides or other.block_size % own.block_size):
        raise TransferError(
            f"the prefiller frees blocks of {name} that the decoder needs: the block sizes are "
            f"{other.block_size} and {own.block_size}. Give both sides the same --block-size and "
            "--disable-hybrid-kv-cache-manager"
        )


def assign_shares(
    decoder: RankLayout, prefiller: Sequence[RankLayout], decoder_rank: int
) -> list[list[Share]]:
    """For each prefill rank, what it sends to this decode rank. Every head is sent once."""
    shares: list[list[Share]] = [[] for _ in prefiller]
    for name, shard in decoder.layers.items():
        holders = [
            (i, rank.layers[name]) for i, rank in enumerate(prefiller) if name in rank.layers
        ]
        for index, section in enumerate(shard.sections):
            first = section.first_head
            sources = []
            for head in range(first, first + section.heads):
                copies = [i for i, held in holders if held.sections[index].holds(head)]
                if not copies:
                    raise TransferError(f"no rank of the prefiller holds head {head} of {name}")
                sources.append(copies[decoder_rank % len(copies)])
            most = PIECE_BYTES // section.head_bytes
            for source, run in groupby(sources):
                end = first + len(list(run))
                shares[source] += [
                    Share(name, index, head, min(most, end - head))
                    for head in range(first, end, most)
                ]
                first = end
    return shares
