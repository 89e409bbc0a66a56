// Finds a tile's panels in the paged cache, and fetches them ahead of use.
#pragma once

#include "attention/problem.h"
#include "common/scratch.h"
#include "simd/vec.h"

namespace backend_plugin::ISA {

constexpr int kTilePanels = kTileTokens / kPanelTokens;

// A half-open range of key positions.
struct Span {
  int begin;
  int end;

  SIMD_INLINE bool empty() const { return begin >= end; }
  // Returns the part inside the tile that starts at position `tile`, counted from that start.
  SIMD_INLINE Span within(int tile) const {
    return {greater(begin - tile, 0), lesser(end - tile, kTileTokens)};
  }
};

struct TilePanels {
  const char* panels[kTilePanels];

  // A panel outside `visible` may have no cache block. The nearest visible panel is read in its
  // place, and the mask hides those scores.
  SIMD_INLINE TilePanels(const PagedCache& cache, const RowBlock& block, int tile, Span visible) {
    for (int index = 0; index < kTilePanels; ++index) {
      const int position =
          lesser(greater(tile + index * kPanelTokens, visible.begin), visible.end - 1);
      panels[index] = cache.data +
                      block.block_table[position / cache.block_size] * cache.block_bytes +
                      block.kv_head * cache.head_bytes +
                      position % cache.block_size / kPanelTokens * cache.panel_bytes;
    }
  }
};

// Cache blocks lie anywhere in memory, so the hardware prefetcher cannot predict the next tile.
// Prefetching all of it at once would stall the core, so each tick() prefetches a small part during
// the current tile's arithmetic.
class Prefetcher {
 public:
  SIMD_INLINE void start(const TilePanels& next, int64_t panel_bytes, int ticks) {
    for (int index = 0; index < kTilePanels; ++index) panels_[index] = next.panels[index];
    offset_ = 0;
    end_ = panel_bytes;
    bytes_per_tick_ = round_up(static_cast<int>(panel_bytes / ticks) + 1, kCacheLineBytes);
  }

  SIMD_INLINE void tick() {
    const int64_t stop = lesser(offset_ + bytes_per_tick_, end_);
    for (; offset_ < stop; offset_ += kCacheLineBytes) {
      SIMD_UNROLL for (const char* panel : panels_) fetch_into_l2(panel + offset_);
    }
  }

 private:
  const char* panels_[kTilePanels] = {};
  int64_t offset_ = 0;
  int64_t end_ = 0;
  int64_t bytes_per_tick_ = 0;
};

}  // namespace backend_plugin::ISA
