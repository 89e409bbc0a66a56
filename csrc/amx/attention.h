// AMX's micro-kernels for attention in bfloat16: 16 rows and one tile of keys. They stand in for
// those of attention/products.h, and may read the rows after the last one that counts.
#pragma once

#include "amx/tiles.h"
#include "attention/products.h"

namespace backend_plugin::ISA {

// The k-steps of the two products. A panel's keys have a run of 16 for each 32 elements of a head,
// but its values have only one for each pair of its tokens.
constexpr int kKeySteps = kMatrixDepth / 2, kValueSteps = kPanelTokens / 2;

// With other sizes, a tile would reach into the next panel.
SIMD_INLINE bool fits_matrix_unit(const PagedCache& cache) {
  return cache.head_size % kMatrixDepth == 0 && cache.value_size % kLanes == 0;
}

// Calls body(tile, index) for the first `count` of the four tiles of sums.
template <typename Body>
SIMD_INLINE void for_each_sum_tile(int count, const Body& body) {
  body(Matrix<0>{}, 0);
  if (count > 1) body(Matrix<1>{}, 1);
  if (count > 2) body(Matrix<2>{}, 2);
  if (count > 3) body(Matrix<3>{}, 3);
}

[[gnu::noinline, gnu::flatten]] inline void score_keys_in_matrices(
    float* scores, const BFloat16* queries, int64_t chunk_stride, const PagedCache& cache,
    const TilePanels& tile, Prefetcher& prefetcher) {
  static_assert(kChunkSize == kMatrixDepth && kTilePanels == 4);
  Matrix<4> rows;
  Matrix<6> keys;
  for_each_sum_tile(kTilePanels, [](auto sums, int) { sums.zero(); });
  for (int done = 0; done < cache.head_size; done += kMatrixDepth, queries += chunk_stride) {
    prefetcher.tick();
    rows.load(queries, kChunkSize * sizeof(BFloat16));
    const int64_t offset = kPanelTokens * (cache.stored_value_size + done) * sizeof(BFloat16);
    for_each_sum_tile(kTilePanels, [&](auto sums, int panel) {
      keys.load(tile.panels[panel] + offset, kMatrixRowBytes);
      sums.add_bfloat16(rows, keys);
    });
  }
  for_each_sum_tile(kTilePanels, [&](auto sums, int panel) {
    sums.store(scores + panel * kPanelTokens, kTileTokens * sizeof(float));
  });
}

// Covers up to 64 columns from `column` on, of `count` rows.
[[gnu::noinline, gnu::flatten]] inline void add_values_in_matrices(
    float* sums, int64_t sum_stride, const Rescaling* rescalings, int count,
    const BFloat16* weights, int64_t value_stride, int column, int vectors, const TilePanels& tile,
    Span span, Prefetcher& prefetcher) {
  Matrix<5> rows;
  Matrix<7> values;
  for_each_sum_tile(vectors, [](auto product, int) { product.zero(); });
  for (int token = span.begin / kPanelTokens * kPanelTokens; token < span.end;
       token += kPanelTokens) {
    prefetcher.tick();
    const char* source = tile.panels[token / kPanelTokens] + column * sizeof(uint32_t);
    int64_t stride = value_stride * sizeof(uint32_t);
    // Past the span's end the cache may hold a stale NaN, which a weight of zero would not remove.
    Words cleaned[kValueSteps][4];
    if (span.end - token < kPanelTokens) {
      for (int step = 0; step < kValueSteps; ++step) {
        const int valid = span.end - token - 2 * step;
        const uint32_t kept = valid >= 2 ? 0xffffffff : valid == 1 ? 0xffff : 0;
        for (int vector = 0; vector < vectors; ++vector) {
          cleaned[step][vector] =
              load_bits<Words>(source + step * stride + vector * sizeof(Words)) & kept;
        }
      }
      source = reinterpret_cast<const char*>(cleaned), stride = sizeof cleaned[0];
    }
    rows.load(weights + token, kTileTokens * sizeof(BFloat16));
    for_each_sum_tile(vectors, [&](auto product, int vector) {
      values.load(source + vector * sizeof(Words), stride);
      product.add_bfloat16(rows, values);
    });
  }
  Vec products[kMatrixRows][4];
  for_each_sum_tile(vectors, [&](auto product, int vector) {
    product.store(&products[0][vector], sizeof products[0]);
  });
  for (int row = 0; row < count; ++row) {
    for (int vector = 0; vector < vectors; ++vector) {
      float* at = sums + row * sum_stride + column + vector * kLanes;
      store(at, rescalings[row].add(load(at), products[row][vector]));
    }
  }
}

}  // namespace backend_plugin::ISA
