// The indexer's scores: for each key, the sum over heads of weight * relu(query . key). Each lane
// holds one key and adds the heads in order, so a score does not depend on the rest of the batch.
#pragma once

#include "attention/products.h"
#include "sparse/problem.h"

namespace backend_plugin::ISA {

template <typename T>
void score_index(const IndexProblem& problem, const IndexTask& task) {
  using RowElement = typename Dot<T>::RowElement;
  const PagedCache& cache = problem.cache;
  const int heads = problem.heads, padded_heads = round_up(heads, kMaxLanes);
  const size_t query_elements = size_t{1} * heads * round_up(cache.head_size, kChunkSize);
  auto* weights = static_cast<float*>(thread_scratch(
      Scratch::kKernel, padded_heads * sizeof(float) + query_elements * sizeof(RowElement)));
  auto* queries = reinterpret_cast<RowElement*>(weights + padded_heads);
  const auto of_token = [&](const HeadTensor& tensor) {
    return static_cast<const T*>(tensor.data) + task.token * tensor.token_stride;
  };
  stage_row(weights, of_token(problem.weights), heads);
  for (int head = 0; head < heads; ++head) {
    const T* query = of_token(problem.query) + head * problem.query.head_stride;
    for (int at = 0; at < cache.head_size; at += kChunkSize) {
      stage_row(queries + at * heads + head * kChunkSize, query + at,
                lesser(kChunkSize, cache.head_size - at));
    }
  }

  RowBlock block{};
  block.block_table = task.block_table;
  const Span keys{task.first_key, task.end_key};
  alignas(kCacheLineBytes) float products[kTileRows * kTileTokens] = {};
  Prefetcher prefetcher;
  for (int tile = keys.begin; tile < keys.end; tile += kTileTokens) {
    if (tile + kTileTokens < keys.end) {
      prefetcher.start(TilePanels(cache, block, tile + kTileTokens, keys), cache.panel_bytes,
                       ceil_div(heads, kTileRows) * ceil_div(cache.head_size, kChunkSize));
    }
    const TilePanels panels(cache, block, tile, keys);
    float* scores = task.scores + tile;
    for (int key = 0; key < kTileTokens; key += kLanes) store(scores + key, Vec{});
    for (int first = 0; first < heads; first += kTileRows) {
      with_constant<kTileRows>(heads - first, [&](auto rows) {
        constexpr int kRows = decltype(rows)::value;
        score_keys<T, kRows>(products, queries + first * kChunkSize, heads * kChunkSize, cache,
                             panels, keys.within(tile), prefetcher);
        for (int key = 0; key < kTileTokens; key += kLanes) {
          Vec sum = load(scores + key);
          SIMD_UNROLL for (int row = 0; row < kRows; ++row) {
            const Vec product = load(products + row * kTileTokens + key);
            sum = fma(splat(weights[first + row]), product < 0.0f ? Vec{} : product, sum);
          }
          store(scores + key, sum);
        }
      });
    }
  }
}

}  // namespace backend_plugin::ISA
