// The two micro-kernels of attention, Q K^T and P V, for one row group and one tile of keys.
#pragma once

#include "attention/panels.h"
#include "attention/state.h"
#include "simd/tile.h"

namespace backend_plugin::ISA {

// Queries are staged as [chunk][row][kChunkSize]. Rows are then a constant distance apart whatever
// the head size, so one register addresses all of them. The usual head sizes are multiples of 32.
constexpr int kChunkSize = 32;

// scores[row][token] = queries[row] . key(token). Tokens outside `span` may be left unwritten.
template <typename T, int kRows>
[[gnu::noinline, gnu::flatten]] void score_keys(float* scores,
                                                const typename Dot<T>::RowElement* queries,
                                                int64_t chunk_stride, const PagedCache& cache,
                                                const TilePanels& tile, Span span,
                                                Prefetcher& prefetcher) {
  constexpr int kPack = Dot<T>::kPack, kPassTokens = kTileVectors * kLanes;
  const int head_size = cache.head_size;
  for (int first = span.begin / kPassTokens * kPassTokens; first < span.end; first += kPassTokens) {
    const T* keys[kTileVectors];
    SIMD_UNROLL for (int vector = 0; vector < kTileVectors; ++vector) {
      const unsigned token = first + vector * kLanes;
      keys[vector] = reinterpret_cast<const T*>(tile.panels[token / kPanelTokens]) +
                     kPanelTokens * cache.stored_value_size + token % kPanelTokens * kPack;
    }
    Tile<T, kRows, kTileVectors> product;
    const auto* chunk = queries;
    for (int done = 0; done < head_size; done += kChunkSize, chunk += chunk_stride) {
      prefetcher.tick();
      const auto* stop = chunk + lesser(kChunkSize, head_size - done);
      for (const auto* query = chunk; query < stop; query += kPack) {
        product.step(query, kChunkSize,
                     [&](int vector) { return Dot<T>::load_column(keys[vector]); });
        SIMD_UNROLL for (const T*& key : keys) key += kPack * kPanelTokens;
      }
    }
    product.for_each([&](int row, int vector) {
      store(scores + row * kTileTokens + first + vector * kLanes, product.sums[row][vector]);
    });
  }
}

// sums[row][column...] += weights[row][token] * value(token)[column...], over `span`. Each row
// has an entry in `rescalings`, which is null if none of them is needed.
// Nothing past span.end is multiplied, because the cache may hold a stale NaN there, which even a
// weight of zero would not remove.
template <typename T, int kRows, int kVectors>
[[gnu::noinline, gnu::flatten]] void add_values(float* sums, int64_t sum_stride,
                                                const Rescaling* rescalings,
                                                const typename Dot<T>::RowElement* weights,
                                                int64_t value_size, int column,
                                                const TilePanels& tile, Span span,
                                                Prefetcher& prefetcher) {
  constexpr int kPack = Dot<T>::kPack;
  const auto values_at = [&](unsigned token) {
    return reinterpret_cast<const T*>(tile.panels[token / kPanelTokens]) +
           token % kPanelTokens * value_size + column * kPack;
  };
  Tile<T, kRows, kVectors> product;
  const int whole_end = span.end / kPack * kPack;
  for (int token = span.begin / kPack * kPack; token < whole_end;) {
    prefetcher.tick();
    const T* values = values_at(token);
    for (const int stop = lesser((token | (kPanelTokens - 1)) + 1, whole_end); token < stop;
         token += kPack, values += kPack * value_size) {
      product.step(weights + token, kTileTokens, [&](int vector) {
        return Dot<T>::load_column(values + vector * kLanes * kPack);
      });
    }
  }
  if constexpr (kPack == 2) {
    if (whole_end < span.end) {
      const T* values = values_at(whole_end);
      product.step(weights + whole_end, kTileTokens, [&](int vector) {
        return Dot<T>::first_of_pair(Dot<T>::load_column(values + vector * kLanes * kPack));
      });
    }
  }
  const auto add_to_sums = [&](const auto& add) {
    product.for_each([&](int row, int vector) {
      float* at = sums + row * sum_stride + column + vector * kLanes;
      store(at, add(row, load(at), product.sums[row][vector]));
    });
  };
  if (rescalings == nullptr) return add_to_sums([](int, Vec sum, Vec more) { return sum + more; });
  add_to_sums([&](int row, Vec sum, Vec more) { return rescalings[row].add(sum, more); });
}

// Estimates how often the two micro-kernels call tick() for one row group and one tile.
SIMD_INLINE int ticks_per_row_group(const PagedCache& cache) {
  constexpr int kPassSize = kTileVectors * kLanes;
  return kTileTokens / kPassSize * (round_up(cache.head_size, kChunkSize) / kChunkSize) +
         round_up(cache.value_size, kPassSize) / kPassSize * kTilePanels;
}

}  // namespace backend_plugin::ISA
