// Strips: the panels that a register tile holds side by side.
#pragma once

#include "common/scratch.h"
#include "linear/problem.h"
#include "simd/vec.h"

namespace backend_plugin::ISA {

constexpr int kPanelVectors = kPanelOutputs / kLanes;

// So few rows stream: they only wait for memory, and each panel of their strip is a stream. More
// streams than these, or fetches into the L1 cache, compete for the core's few miss buffers.
constexpr int kStreamingRows = 2;
constexpr int kStreamingPanels = 2;
// Enough for the latency of memory that other machines on the host are keeping busy.
constexpr int kStreamLeadBytes = 4096;

SIMD_INLINE void fetch_into_l2(const char* address) { __builtin_prefetch(address, 0, 2); }

// The panels of a strip, if `sums` registers hold a group of `rows`.
SIMD_INLINE constexpr int strip_panels(int sums, int rows) {
  return lesser(rows <= kStreamingRows ? kStreamingPanels : kMaxStripPanels,
                sums / kPanelVectors / rows);
}

// Calls body(first row, rows) for each group of up to `most` rows. They are of nearly one size,
// because a small tile cannot hide an instruction's latency.
template <typename Body>
SIMD_INLINE void for_each_group(int rows, int most, const Body& body) {
  const int groups = ceil_div(rows, most), smaller = rows / groups, larger_groups = rows % groups;
  for (int group = 0, row = 0; group < groups; ++group) {
    const int count = smaller + (group < larger_groups);
    body(row, count);
    row += count;
  }
}

// The same place in each panel of a strip.
struct Strip {
  const char* panels[kMaxStripPanels];
};

// What to fetch during the arithmetic: `step` more bytes of each panel at each step of the sum.
struct Lookahead {
  const Strip& strip;
  int64_t offset;
  int64_t step;
};

// A range of panels, cut into strips. A strip's panels are neighbours, except when streaming. Then
// each comes from its own share of the range, so that every stream runs on unbroken from one strip
// to the next.
template <int kPanels>
class Strips {
 public:
  SIMD_INLINE Strips(int first_panel, int end_panel, bool streaming)
      : first_(first_panel),
        end_(end_panel),
        count_(ceil_div(end_panel - first_panel, kPanels)),
        streaming_(streaming) {}

  SIMD_INLINE int count() const { return count_; }

  // The last panel stands in for those past the end, whose sums are dropped.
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

  // Ahead of `write`, whose stores would otherwise wait for a line of memory in every row.
  template <typename T>
  SIMD_INLINE void fetch_outputs(const Product& product, int strip, int first_row,
                                 int end_row) const {
    for (int row = first_row; row < end_row; ++row) {
      SIMD_UNROLL for (int index = 0; index < kPanels; ++index) {
        __builtin_prefetch(product.out[row] + panel_of(strip, index) * kPanelOutputs * sizeof(T),
                           1);
      }
    }
  }

  // Stores sums[row - first_row][panel][16], times `scales` if there are any, plus the bias.
  template <typename T>
  [[gnu::noinline, gnu::flatten]] void write(const MatrixShape& shape, const Product& product,
                                             int strip, const float* sums, int first_row,
                                             int end_row, const Strip* scales = nullptr) const {
    const T* bias = static_cast<const T*>(product.bias);
    for (int index = 0; index < kPanels && panel_of(strip, index) < end_; ++index) {
      const int first = panel_of(strip, index) * kPanelOutputs;
      const int size = lesser(kPanelOutputs, shape.outputs - first);
      for (int row = first_row; row < end_row; ++row) {
        T* out = reinterpret_cast<T*>(product.out[row]) + first;
        for_each_vector(size, [&](int64_t at, int count) {
          Vec sum = load(sums + ((row - first_row) * kPanels + index) * kPanelOutputs + at);
          if (scales != nullptr) sum *= load_bits<Vec>(scales->panels[index] + at * sizeof(float));
          if (bias != nullptr) sum += load(bias + first + at, count);
          store(out + at, sum, count);
        });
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
