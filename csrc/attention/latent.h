// A latent cache holds only keys, whose first elements are also the values. This file transposes
// those elements into the layout of values, once per tile for all the rows of a block.
#pragma once

#include "attention/panels.h"
#include "simd/tile.h"
#include "simd/transpose.h"

namespace backend_plugin::ISA {

// Returns the distance between tokens in the copy. It is an odd multiple of 16 elements, which
// holds whole vectors and puts successive tokens into different sets of the L1 cache.
SIMD_INLINE int copied_value_size(const PagedCache& cache) {
  return round_up(cache.value_size, kMaxLanes) | kMaxLanes;
}

template <typename T>
[[gnu::noinline, gnu::flatten]] void copy_values(T* values, const T* keys,
                                                 const PagedCache& cache) {
  constexpr int kPack = Dot<T>::kPack, kSide = kLanes / kPack;
  const int stride = copied_value_size(cache), last = cache.head_size - kPack;
  for (int column = 0; column < cache.value_size; column += kLanes) {
    for (int token = 0; token < kPanelTokens; token += kLanes) {
      Words square[kSide];
      SIMD_UNROLL for (int row = 0; row < kSide; ++row) {
        const T* source = keys + lesser(column + row * kPack, last) * kPanelTokens + token * kPack;
        square[row] = (Words)Dot<T>::load_column(source);
        if constexpr (kPack == 2) {
          // Keys pair two elements of one token, but values pair one element of two tokens, so
          // neighbouring lanes exchange a half each.
          const Words own = square[row], other = shuffle(own, own, lane_numbers() ^ 1);
          const Words kept = (lane_numbers() & 1) == 0 ? Words{} + 0xffff : Words{} + 0xffff0000;
          square[row] = (own & kept) | ((other << 16 | other >> 16) & ~kept);
        }
      }
      transpose<kPack>(square);
      SIMD_UNROLL for (int row = 0; row < kSide; ++row) {
        T* target = values + (token + row * kPack) * stride + column * kPack;
        if constexpr (kPack == 2) {
          store_bits(target, square[row]);
        } else {
          store(target, (Vec)square[row]);
        }
      }
    }
  }
}

// Fills `copy`, which has room for one tile, and returns its panels. The panels outside `span` are
// not copied.
template <typename T>
SIMD_INLINE TilePanels values_of_latents(T* copy, TilePanels tile, const PagedCache& cache,
                                         Span span) {
  for (int index = span.begin / kPanelTokens; index * kPanelTokens < span.end; ++index) {
    T* values = copy + index * kPanelTokens * copied_value_size(cache);
    copy_values(values, reinterpret_cast<const T*>(tile.panels[index]), cache);
    tile.panels[index] = reinterpret_cast<const char*>(values);
  }
  return tile;
}

}  // namespace backend_plugin::ISA
