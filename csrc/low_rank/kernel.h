// The two products of a LoRA adapter. low_rank/problem.h describes their layout.
//
// In a decode step an adapter has few rows, and both products only wait for memory. So the first
// row group prefetches ahead of itself, right through the slot, and later groups find the factors
// in a cache. No sum's order depends on the rows beside it or on the range of panels.
#pragma once

#include "common/scratch.h"
#include "linear/strip.h"
#include "low_rank/problem.h"
#include "simd/tile.h"

namespace backend_plugin::ISA {

constexpr int kLowRankRows = lesser(kMaxGroupRows, kSumRegisters / kPanelVectors / kShrinkChains);

// Prefetches for a loop that reads the `kCount` elements at `here` in each iteration.
template <int kCount, typename T>
SIMD_INLINE void fetch_ahead(const T* here) {
  SIMD_UNROLL for (int at = 0; at < kCount * int{sizeof(T)}; at += kCacheLineBytes) {
    fetch_into_l2(reinterpret_cast<const char*>(here) + kStreamLeadBytes + at);
  }
}

// Multiplies staged rows, which are `depth` apart, by one panel of A.
template <typename T, int kRows>
SIMD_INLINE void shrink_panel(typename Dot<T>::RowElement* inner, int inner_stride,
                              const typename Dot<T>::RowElement* rows, const T* panel, int depth,
                              bool prefetch) {
  constexpr int kPack = Dot<T>::kPack, kStep = kPack * kPanelOutputs;
  Tile<T, kRows, kPanelVectors> chains[kShrinkChains];
  for (int at = 0; at < depth; at += kShrinkChains * kPack, panel += kShrinkChains * kStep) {
    if (prefetch) fetch_ahead<kShrinkChains * kStep>(panel);
    SIMD_UNROLL for (int chain = 0; chain < kShrinkChains; ++chain) {
      chains[chain].step(rows + at + chain * kPack, depth, [&](int vector) {
        return Dot<T>::load_column(panel + chain * kStep + vector * kLanes * kPack);
      });
    }
  }
  chains[0].for_each([&](int row, int vector) {
    Vec sum = chains[0].sums[row][vector];
    SIMD_UNROLL for (int chain = 1; chain < kShrinkChains; ++chain) {
      sum += chains[chain].sums[row][vector];
    }
    store(inner + row * inner_stride + vector * kLanes, sum);
  });
}

template <typename T>
[[gnu::flatten]] void shrink(const LowRankShape& shape, const LowRankBlock& block, int first_panel,
                             int end_panel) {
  using RowElement = typename Dot<T>::RowElement;
  const int depth = shape.depth, inner_stride = block.inner_panels * kPanelOutputs;
  const int64_t panel_size = int64_t{depth} * kPanelOutputs;
  const T* a = static_cast<const T*>(block.factors);
  // Nothing has prefetched the start of the stream. It arrives while the rows are staged.
  for (int at = 0; at < kStreamLeadBytes; at += kCacheLineBytes) {
    fetch_into_l2(reinterpret_cast<const char*>(a + first_panel * panel_size) + at);
  }
  auto* staged = static_cast<RowElement*>(
      thread_scratch(Scratch::kKernel, sizeof(RowElement) * kLowRankRows * depth));
  for_each_group(block.rows, kLowRankRows, [&](int first_row, int rows) {
    for (int row = 0; row < rows; ++row) {
      RowElement* target = staged + row * depth;
      stage_row(target, reinterpret_cast<const T*>(block.x[first_row + row]), shape.inputs);
      for (int at = shape.inputs; at < depth; ++at) target[at] = RowElement{};
    }
    RowElement* inner = static_cast<RowElement*>(block.inner) + first_row * inner_stride;
    with_constant<kLowRankRows>(rows, [&](auto constant) {
      for (int panel = first_panel; panel < end_panel; ++panel) {
        shrink_panel<T, decltype(constant)::value>(inner + panel * kPanelOutputs, inner_stride,
                                                   staged, a + panel * panel_size, depth,
                                                   first_row == 0);
      }
    });
  });
}

// Multiplies inner rows by one panel of B, and adds the first `outputs` results to each row of
// `out`, starting at `column`.
template <typename T, int kRows>
SIMD_INLINE void expand_panel(char* const* out, int column, int outputs,
                              const typename Dot<T>::RowElement* inner, int inner_stride,
                              const T* panel, int rank, bool prefetch) {
  constexpr int kPack = Dot<T>::kPack, kStep = kPack * kPanelOutputs;
  Tile<T, kRows, kPanelVectors> tile;
  for (int at = 0; at < rank; at += kPack, panel += kStep) {
    if (prefetch) fetch_ahead<kStep>(panel);
    tile.step(inner + at, inner_stride,
              [&](int vector) { return Dot<T>::load_column(panel + vector * kLanes * kPack); });
  }
  tile.for_each([&](int row, int vector) {
    const int count = lesser(kLanes, outputs - vector * kLanes);
    if (count <= 0) return;
    T* target = reinterpret_cast<T*>(out[row]) + column + vector * kLanes;
    store(target, load(target, count) + tile.sums[row][vector], count);
  });
}

template <typename T>
[[gnu::flatten]] void expand(const LowRankShape& shape, const LowRankBlock& block, int first_panel,
                             int end_panel) {
  using RowElement = typename Dot<T>::RowElement;
  const int inner_stride = block.inner_panels * kPanelOutputs;
  for_each_group(block.rows, kLowRankRows, [&](int first_row, int rows) {
    const RowElement* inner = static_cast<RowElement*>(block.inner) + first_row * inner_stride;
    const T* b = static_cast<const T*>(block.factors) + int64_t{inner_stride} * shape.depth;
    for (int part = 0, column = 0, panels_before = 0; part < shape.parts; ++part) {
      const int rank = block.ranks[part], outputs = shape.part_outputs[part];
      const int panels = ceil_div(outputs, kPanelOutputs);
      const int end = rank > 0 ? lesser(panels, end_panel - panels_before) : 0;
      with_constant<kLowRankRows>(rows, [&](auto constant) {
        for (int panel = greater(0, first_panel - panels_before); panel < end; ++panel) {
          const int at = panel * kPanelOutputs;
          expand_panel<T, decltype(constant)::value>(block.out + first_row, column + at,
                                                     outputs - at, inner, inner_stride,
                                                     b + int64_t{at} * rank, rank, first_row == 0);
        }
      });
      inner += rank;
      b += int64_t{panels} * kPanelOutputs * rank;
      column += outputs;
      panels_before += panels;
    }
  });
}

template <typename T>
constexpr LowRankKernels kLowRankKernels = {shrink<T>, expand<T>};

}  // namespace backend_plugin::ISA
