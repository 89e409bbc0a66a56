// A strip is the panels that a micro-kernel multiplies side by side, and a row group is the rows
// that it takes at once. This file cuts a GEMM into both, for every weight format.
#pragma once

#include "common/scratch.h"
#include "linear/problem.h"
#include "simd/vec.h"

namespace backend_plugin::ISA {

constexpr int kPanelVectors = kPanelOutputs / kLanes;

// With at most kStreamingRows rows, a GEMM is bound by memory bandwidth. The kernel then streams
// the weights: it reads each panel of a strip as one long sequential run, and prefetches that into
// the L2 cache. Two streams reach the full bandwidth. More streams, or prefetches into the L1
// cache, compete for the core's few miss buffers.
constexpr int kStreamingRows = 2;
constexpr int kStreamingPanels = 2;
// How far ahead a stream prefetches. Two streams keep 8 KiB in flight, which at 20 GB/s covers a
// latency of 400 ns. Memory can be that slow while other virtual machines are using it.
constexpr int kStreamLeadBytes = 4096;

// The number of panels in a strip, when `sums` registers must hold the sums of `rows` rows.
SIMD_INLINE constexpr int strip_panels(int sums, int rows) {
  return lesser(rows <= kStreamingRows ? kStreamingPanels : kMaxStripPanels,
                sums / kPanelVectors / rows);
}

// Calls body(first row, rows) for each group of up to `most` rows. The groups are made about equal,
// because a small last group would have too few independent sums to hide an FMA's latency.
template <typename Body>
SIMD_INLINE void for_each_group(int rows, int most, const Body& body) {
  const int groups = ceil_div(rows, most), smaller = rows / groups, larger_groups = rows % groups;
  for (int group = 0, row = 0; group < groups; ++group) {
    const int count = smaller + (group < larger_groups);
    body(row, count);
    row += count;
  }
}

// Points at the same input in each panel of a strip.
struct Strip {
  const char* panels[kMaxStripPanels];
};

// Tells a micro-kernel what to prefetch. It starts `offset` bytes into each panel of `strip`, and
// moves on by `step` bytes in each iteration of its loop over K.
struct Lookahead {
  const Strip& strip;
  int64_t offset;
  int64_t step;
};

// Cuts a range of panels into strips. Normally a strip's panels are adjacent: (0, 1), (2, 3) and so
// on. For streaming, each comes from its own part of the range: (0, n), (1, n + 1) and so on. Each
// stream then continues at the next address when the next strip begins.
template <int kPanels>
class Strips {
 public:
  SIMD_INLINE Strips(int first_panel, int end_panel, bool streaming)
      : first_(first_panel),
        end_(end_panel),
        count_(ceil_div(end_panel - first_panel, kPanels)),
        streaming_(streaming) {}

  SIMD_INLINE int count() const { return count_; }

  // The last strip may reach past the range. It reads the last panel again in place of the missing
  // ones, and `write` drops those sums.
  SIMD_INLINE int panel_to_read(int strip, int index) const {
    return lesser(panel_of(strip, index), end_ - 1);
  }

  SIMD_INLINE Strip at(int strip, const void* weight, int64_t panel_bytes) const {
    Strip found{};
    for (int index = 0; index < kPanels; ++index) {
      found.panels[index] =
          static_cast<const char*>(weight) + panel_to_read(strip, index) * panel_bytes;
    }
    return found;
  }

  // Prefetches the outputs, or `write` would wait for a cache miss in every row. When streaming,
  // there are so few rows that their outputs are in a cache already.
  template <typename T>
  SIMD_INLINE void fetch_outputs(const Product& product, int strip, int first_row,
                                 int end_row) const {
    if (streaming_) return;
    const int skipped = product.fusion ? product.fusion->first_output : 0;
    const auto fetch = [&](const char* const* rows) {
      for (int row = first_row; row < end_row; ++row) {
        SIMD_UNROLL for (int index = 0; index < kPanels; ++index) {
          const int64_t output = panel_of(strip, index) * kPanelOutputs - skipped;
          fetch_into_l1(rows[row] + output * sizeof(T));
        }
      }
    };
    fetch(product.out);
    if (product.operand != nullptr && product.operand != product.out) fetch(product.operand);
  }

  // The GEMM's epilogue. It multiplies sums[row - first_row][panel][16] by each output's scale if
  // `scales` is given, adds the bias, and stores the result as T or hands it to the fusion.
  template <typename T>
  [[gnu::noinline, gnu::flatten]] void write(const MatrixShape& shape, const Product& product,
                                             int strip, const float* sums, int first_row,
                                             int end_row, const Strip* scales = nullptr) const {
    const T* bias = static_cast<const T*>(product.bias);
    char* const* out = product.out;
    const Fusion* fusion = product.fusion;
    alignas(kCacheLineBytes) T results[kMaxEpilogueRows][kMaxEpilogueOutputs];
    int waiting = 0;  // outputs in each row of `results`
    for (int index = 0; index < kPanels && panel_of(strip, index) < end_; ++index) {
      const int first = panel_of(strip, index) * kPanelOutputs;
      const int size = lesser(kPanelOutputs, shape.outputs - first);
      for_each_vector(size, [&](int64_t at, int count) {
        // Neither default changes any sum, not even -0.
        const Vec scale =
            scales ? load_bits<Vec>(scales->panels[index] + at * sizeof(float)) : splat(1.0f);
        const Vec addend = bias ? load(bias + first + at, count) : splat(-0.0f);
        const float* sum = sums + index * kPanelOutputs + at;
        for (int row = first_row; row < end_row; ++row, sum += kPanels * kPanelOutputs) {
          T* target =
              fusion ? results[row - first_row] + waiting : reinterpret_cast<T*>(out[row]) + first;
          store(target + at, load(sum) * scale + addend, count);
        }
      });
      waiting += size;
      // Adjacent panels go to the fusion together, which gives the CPU more vectors to overlap.
      const bool is_last = index + 1 == kPanels || panel_of(strip, index + 1) >= end_;
      if (fusion && (streaming_ || is_last)) {
        fusion->finish(product, results, first + size - waiting - fusion->first_output, waiting,
                       first_row, end_row);
        waiting = 0;
      }
    }
  }

 private:
  SIMD_INLINE int panel_of(int strip, int index) const {
    return first_ + (streaming_ ? index * count_ + strip : strip * kPanels + index);
  }

  const int first_;
  const int end_;
  const int count_;
  const bool streaming_;
};

}  // namespace backend_plugin::ISA
