// The inner loop of a linear layer: a group of rows times a strip of panels, over one chunk.
#pragma once

#include "linear/strip.h"
#include "simd/tile.h"

namespace backend_plugin::ISA {

constexpr int kGroupRows = lesser(kMaxGroupRows, kSumRegisters / kPanelVectors);

// The inputs in a chunk. Staged rows are this far apart, so that one register addresses them all.
template <typename T>
constexpr int kChunkInputs = 1024 / sizeof(typename Dot<T>::RowElement);

// Continues sums[row][panel][16] over `depth` more inputs, from zero if `fresh`.
template <typename T, int kRows, int kPanels>
[[gnu::noinline, gnu::flatten]] void multiply_chunk(float* sums, bool fresh,
                                                    const typename Dot<T>::RowElement* rows,
                                                    const Strip& strip, int depth,
                                                    const Lookahead& ahead) {
  constexpr int kPack = Dot<T>::kPack, kVectors = kPanels * kPanelVectors;
  const auto sum_at = [&](int row, int vector) {
    return sums + (row * kVectors + vector) * kLanes;
  };
  Tile<T, kRows, kVectors> tile;
  if (!fresh) {
    tile.for_each([&](int row, int vector) { tile.sums[row][vector] = load(sum_at(row, vector)); });
  }
  const Strip own = strip, next = ahead.strip;
  const int64_t fetch_step = ahead.step;
  const auto* end = rows + depth;
  int64_t fetched = ahead.offset, at = 0;
  do {
    SIMD_UNROLL for (int panel = 0; panel < kPanels; ++panel) {
      fetch_into_l2(next.panels[panel] + fetched);
    }
    tile.step(rows, kChunkInputs<T>, [&](int vector) {
      const T* panel = reinterpret_cast<const T*>(own.panels[vector / kPanelVectors]);
      return Dot<T>::load_column(panel + at + vector % kPanelVectors * kLanes * kPack);
    });
    at += kPanelOutputs * kPack;
    fetched += fetch_step;
  } while ((rows += kPack) < end);
  tile.for_each([&](int row, int vector) { store(sum_at(row, vector), tile.sums[row][vector]); });
}

// Rewrites one chunk of a panel in the layout of float32.
template <typename T>
SIMD_INLINE void widen_chunk(float* target, const T* source, int depth) {
  constexpr int kPack = Dot<T>::kPack;
  for (int at = 0; at < depth * kPanelOutputs; at += kPack * kPanelOutputs) {
    SIMD_UNROLL for (int lane = 0; lane < kPanelOutputs; lane += kLanes) {
      const auto column = Dot<T>::load_column(source + at + lane * kPack);
      SIMD_UNROLL for (int part = 0; part < kPack; ++part) {
        store(target + at + part * kPanelOutputs + lane, Dot<T>::part(column, part));
      }
    }
  }
}

}  // namespace backend_plugin::ISA
