// Flash attention over the paged cache, for one block of rows.
#pragma once

#include "amx/attention.h"
#include "attention/latent.h"
#include "attention/merge.h"
#include "attention/products.h"
#include "attention/softmax.h"

namespace backend_plugin::ISA {

// The KV cache holds `Stored`, which is T or int8_t. With int8_t, the keys' scales are applied to
// the scores and the values' scales to the softmax weights. The cache is thus never dequantized,
// which would round it a second time.
template <typename T, typename Stored, bool kInMatrices = false>
class BlockAttention {
  using RowElement = typename Dot<Stored>::RowElement;
  static constexpr bool kScaled = sizeof(Stored) == 1;
  static constexpr int kGroupRows = kInMatrices ? kMatrixRows : kTileRows;

 public:
  BlockAttention(const AttentionProblem& problem, const RowBlock& block)
      : problem_(problem),
        block_(block),
        state_floats_(int64_t{block.rows} * problem.state_size),
        modified_scores_(problem.soft_cap > 0 || problem.alibi_slopes != nullptr) {
    const size_t row_elements =
        size_t{1} * block.rows * (kTileTokens + round_up(problem.cache.head_size, kChunkSize)) +
        (kInMatrices ? kMatrixRows * kTileTokens : 0);
    const size_t copied = is_latent() ? kTileTokens * copied_value_size(problem.cache) : 0;
    totals_ = static_cast<float*>(
        thread_scratch(Scratch::kKernel, 2 * state_floats_ * sizeof(float) + copied * sizeof(T) +
                                             row_elements * sizeof(RowElement)));
    copied_values_ = reinterpret_cast<T*>(totals_ + 2 * state_floats_);
    weights_ = reinterpret_cast<RowElement*>(copied_values_ + copied);
    queries_ = weights_ + block.rows * kTileTokens;
    for (int row = 0; row < block.rows; ++row) {
      positions_[row] = block.first_position + (block.first_row + row) / problem.group;
      ends_[row] = positions_[row] + 1 + (problem.lookahead ? problem.lookahead[token(row)] : 0);
    }
  }

  void attend(const AttentionTask& task) {
    const int head_size = problem_.cache.head_size;
    for (int row = 0; row < block_.rows; ++row) {
      const T* query = row_in<T>(problem_.query, problem_, block_, row);
      for (int at = 0; at < head_size; at += kChunkSize) {
        stage_row(queries_ + at * block_.rows + row * kChunkSize, query + at,
                  lesser(kChunkSize, head_size - at));
      }
    }
    const Span seen = visible(0, block_.rows);
    const int task_end = lesser(seen.end, start_of(task.end_segment));
    // Only a block's first task can add up its segments, since they are merged from the left.
    const bool adds_up = task.first_segment == block_.first_segment;
    float* totals = block_.partials ? block_.partials : totals_;
    for (int segment = task.first_segment; segment < task.end_segment; ++segment) {
      // Adding one tile to the totals gives the same bits as merging it into them.
      const bool first = segment == task.first_segment, is_short = segment < kShortSegments;
      float* states = !adds_up            ? partial(segment)
                      : first || is_short ? totals
                                          : totals_ + state_floats_;
      for (int row = 0; row < block_.rows && (first || states != totals); ++row) {
        state(states, row).clear();
      }
      const int begin = greater(seen.begin, start_of(segment)) / kTileTokens * kTileTokens;
      const int end = lesser(seen.end, start_of(segment + 1));
      for (int tile = begin; tile < end; tile += kTileTokens) {
        if (tile + kTileTokens < task_end) prefetch(tile + kTileTokens, seen);
        attend_tile(states, tile, TilePanels(problem_.cache, block_, tile, seen));
      }
      for (int row = 0; row < block_.rows && adds_up && states != totals; ++row) {
        state(totals, row).merge(state(states, row));
      }
    }
    if (!block_.partials) write_output(totals);
  }

 private:
  bool is_latent() const { return problem_.cache.stored_value_size == 0; }
  int64_t token(int row) const {
    return block_.first_token + positions_[row] - block_.first_position;
  }
  // Returns the keys that at least one of `count` rows attends to.
  Span visible(int row, int count) const {
    return {greater(0, positions_[row] - problem_.window + 1), ends_[row + count - 1]};
  }
  RowState state(float* states, int row) const {
    return {states + row * problem_.state_size, problem_.state_size};
  }
  float* partial(int segment) const {
    return block_.partials + (segment - block_.first_shared + 1) * state_floats_;
  }

  void prefetch(int tile, Span seen) {
    const int row_groups = ceil_div(block_.rows, kGroupRows);
    prefetcher_.start(TilePanels(problem_.cache, block_, tile, seen), problem_.cache.panel_bytes,
                      row_groups * ticks_per_row_group(problem_.cache));
  }

  // Calls body(first row, rows, span) for each row group that attends to any of the tile.
  template <typename Body>
  SIMD_INLINE void for_each_row_group(int tile, const Body& body) {
    for (int row = 0; row < block_.rows; row += kGroupRows) {
      const int count = lesser(kGroupRows, block_.rows - row);
      const Span span = visible(row, count).within(tile);
      if (!span.empty()) body(row, count, span);
    }
  }

  // All rows are multiplied with the tile's keys before any is multiplied with its values, so that
  // only one of the two has to fit in the L1 cache at a time.
  void attend_tile(float* states, int tile, const TilePanels& panels) {
    const PagedCache& cache = problem_.cache;
    for_each_row_group(tile, [&](int row, int count, Span span) {
      score(row, count, panels, span);
      weigh_rows(states, tile, panels, row, count);
    });
    const Span seen = visible(0, block_.rows).within(tile);
    const TilePanels values =
        is_latent() ? values_of_latents(copied_values_, panels, cache, seen) : panels;
    const int value_stride = is_latent() ? copied_value_size(cache) : cache.value_size;
    for_each_row_group(tile, [&](int row, int count, Span span) {
      accumulate(state(states, row).values, row, count, values, value_stride, span);
    });
  }

  SIMD_INLINE void score(int row, int count, const TilePanels& keys, Span span) {
    const RowElement* queries = queries_ + row * kChunkSize;
    const int64_t stride = block_.rows * kChunkSize;
    if constexpr (kInMatrices) {
      score_keys_in_matrices(scores_, queries, stride, problem_.cache, keys, prefetcher_);
    } else {
      with_constant<kTileRows>(count, [&](auto rows) {
        score_keys<Stored, decltype(rows)::value>(scores_, queries, stride, problem_.cache, keys,
                                                  span, prefetcher_);
      });
    }
  }

  SIMD_INLINE void accumulate(float* sums, int row, int count, const TilePanels& values, int stride,
                              Span span) {
    const RowElement* weights = weights_ + row * kTileTokens;
    bool rescales = kInMatrices;
    for (int at = row; at < row + count; ++at) rescales |= rescalings_[at].is_needed();
    const Rescaling* rescalings = rescales ? rescalings_ + row : nullptr;
    const int size = problem_.cache.value_size;
    for (int column = 0; column < size; column += kTileVectors * kLanes) {
      const int vectors = lesser(kTileVectors, ceil_div(size - column, kLanes));
      if constexpr (kInMatrices) {
        add_values_in_matrices(sums, problem_.state_size, rescalings, count, weights, stride,
                               column, vectors, values, span, prefetcher_);
      } else {
        with_constant<kTileRows>(count, [&](auto rows) {
          with_constant<kTileVectors>(vectors, [&](auto width) {
            add_values<Stored, decltype(rows)::value, decltype(width)::value>(
                sums, problem_.state_size, rescalings, weights, stride, column, values, span,
                prefetcher_);
          });
        });
      }
    }
  }

  [[gnu::noinline, gnu::flatten]] void weigh_rows(float* states, int tile, const TilePanels& panels,
                                                  int first, int count) {
    for (int row = first; row < first + count; ++row) {
      RowInTile place{visible(row, 1).within(tile), tile - positions_[row], 0.0f};
      RowElement* weights = weights_ + row * kTileTokens;
      float* scores = scores_ + (row - first) * kTileTokens;
      if constexpr (kScaled) scale_tokens(scores, panels, 0);
      if (place.visible.end - place.visible.begin == kTileTokens && !modified_scores_) {
        rescalings_[row] =
            weigh_row<Stored, true>(weights, scores, problem_, place, state(states, row));
      } else {
        if (problem_.alibi_slopes) {
          place.slope = problem_.alibi_slopes[head_of_row(problem_, block_, row)] * kLog2E;
        }
        rescalings_[row] =
            weigh_row<Stored, false>(weights, scores, problem_, place, state(states, row));
      }
      if constexpr (kScaled) scale_tokens(weights, panels, 1);
    }
  }

  // Multiplies each token's entry in `row` by its key's scale (part 0) or its value's (part 1).
  SIMD_INLINE void scale_tokens(float* row, const TilePanels& panels, int part) const {
    SIMD_UNROLL for (int token = 0; token < kTileTokens; token += kLanes) {
      const char* scales = panels.panels[token / kPanelTokens] + problem_.cache.scales_offset +
                           (part * kPanelTokens + token % kPanelTokens) * sizeof(float);
      store(row + token, load(row + token) * load_bits<Vec>(scales));
    }
  }

  void write_output(float* totals) const {
    for (int row = 0; row < block_.rows; ++row) {
      const RowState total = state(totals, row);
      const float factor = normaliser(problem_, block_, row, total.weight(), total.exponent());
      T* out = row_in<T>(problem_.out, problem_, block_, row);
      for_each_vector(problem_.cache.value_size, [&](int64_t at, int count) {
        store(out + at, load(total.values + at) * factor, count);
      });
    }
  }

  alignas(kCacheLineBytes) float scores_[kGroupRows * kTileTokens] = {};
  Rescaling rescalings_[kMaxBlockRows];  // for the current tile
  int positions_[kMaxBlockRows];
  int ends_[kMaxBlockRows];  // of the keys that each row sees; they never decrease
  const AttentionProblem& problem_;
  const RowBlock& block_;
  const int64_t state_floats_;
  const bool modified_scores_;
  float* totals_;  // followed by the current segment's states
  T* copied_values_;
  RowElement* weights_;
  RowElement* queries_;
  Prefetcher prefetcher_;
};

template <typename T>
void attend(const AttentionProblem& problem, const AttentionTask& task) {
  if (problem.cache.scales_offset != 0) {
    return BlockAttention<T, int8_t>(problem, *task.block).attend(task);
  }
  if constexpr (kHasMatrixUnit && Dot<T>::kPack == 2) {
    if (fits_matrix_unit(problem.cache)) {
      const MatrixUnit unit(kKeySteps, kValueSteps);
      return BlockAttention<T, T, true>(problem, *task.block).attend(task);
    }
  }
  BlockAttention<T, T>(problem, *task.block).attend(task);
}

}  // namespace backend_plugin::ISA
