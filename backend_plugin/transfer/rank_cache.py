"""One rank's cache, as rows that can be copied to and from a staging buffer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from backend_plugin.transfer.channel import TransferError
from backend_plugin.transfer.layout import LayerShard, Share

_NULL_BLOCK = 0

BlockTables = Sequence[Sequence[int]]  # per cache group


@dataclass(frozen=True)
class CachedLayer:
    shard: LayerShard
    group: int
    views: Sequence[Tensor]  # per section: [blocks, rows in a block, heads, ...]

    def first_held_row(self, blocks: BlockTables) -> int:
        """The first row that has a block. Blocks behind a sliding window are never allocated."""
        shard, table = self.shard, blocks[self.group]
        if not shard.row_tokens:
            return 0
        column = next((i for i, block in enumerate(table) if block != _NULL_BLOCK), len(table))
        return column * shard.block_size // shard.row_tokens

    def row_bytes(self, share: Share) -> int:
        return share.heads * self.shard.sections[share.section].head_bytes

    def pair_rows(
        self, share: Share, rows: range, blocks: BlockTables, tokens: int, staged: Tensor
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """For each block, a view of its part of `rows` and the matching view of `staged`."""
        first_head = share.first_head - self.shard.sections[share.section].first_head
        view, table = (
            self.views[share.section].narrow(2, first_head, share.heads),
            blocks[self.group],
        )
        packed = staged[: len(rows) * self.row_bytes(share)].view(view.dtype)
        packed = packed.view(len(rows), *view.shape[2:])
        done = 0
        while done < len(rows):
            column, index = self.shard.place(rows[done], tokens)
            if column >= len(table) or table[column] == _NULL_BLOCK:
                raise TransferError(f"block {column} of {share.layer} is no longer held")
            cached = view[table[column], index : index + len(rows) - done]
            yield cached, packed[done : done + len(cached)]
            done += len(cached)
