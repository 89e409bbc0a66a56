// The GEMM for a few rows and compact weights, which are expanded in registers as they stream in.
// It adds the same terms in the same order as linear/kernel.h, so the results have the same bits.
#pragma once

#include "compact/unit.h"
#include "simd/tile.h"

namespace backend_plugin::ISA {

// A third of the registers that could hold sums are needed for the units' high bytes. On AVX-512
// that leaves 16 sums, for a tile of 8 rows by 2 panels.
constexpr int kCompactSums = kSumRegisters * 2 / 3;
constexpr int kCompactPanels = lesser(kStreamingPanels, kCompactSums / kPanelVectors);
constexpr int kCompactGroupRows = kCompactSums / kPanelVectors / kCompactPanels;
// This kernel expands the weights again for every row group. Beyond three groups it is cheaper to
// expand each chunk once into memory, as linear/kernel.h does.
constexpr int kMaxCompactRows = 3 * kCompactGroupRows;

// A row group starts to prefetch `offset` bytes after its panel's start, and moves on by `step`
// bytes with each unit. Only the first group of a strip reads the weights from memory. So that
// memory does not idle during the later groups, each group prefetches an equal share of what comes
// next.
struct FetchPace {
  int64_t offset;
  int64_t step;
};

SIMD_INLINE FetchPace fetch_pace(int64_t panel_bytes, int units, int group, int groups) {
  const int64_t share = panel_bytes / groups;
  return {kStreamLeadBytes + panel_bytes - share + group * share, share / units};
}

// The micro-kernel, over the whole of K. It sets sums[row][panel][16] from `rows`, which is laid
// out as [unit][row][8].
template <int kRows>
[[gnu::noinline, gnu::flatten]] void multiply_units(float* sums,
                                                    const Dot<BFloat16>::RowElement* rows,
                                                    const void* matrix,
                                                    const Strips<kCompactPanels>& strips, int strip,
                                                    int units, FetchPace pace) {
  constexpr int kVectors = kCompactPanels * kPanelVectors;
  const Words common = common_bytes(matrix);
  UnitReader readers[kCompactPanels];
  const char* ahead[kCompactPanels];
  SIMD_UNROLL for (int index = 0; index < kCompactPanels; ++index) {
    readers[index] = UnitReader(matrix, strips.panel_to_read(strip, index), 0);
    fetch_into_l2(readers[index].later_index());
    ahead[index] = readers[index].position() + pace.offset;
  }
  Tile<BFloat16, kRows, kVectors> tile;
  for (int number = 0; number < units; ++number, rows += kRows * kUnitInputs) {
    Unit read[kCompactPanels];
    SIMD_UNROLL for (int index = 0; index < kCompactPanels; ++index) {
      SIMD_UNROLL for (int plane = 0; plane < 3; ++plane) {
        fetch_into_l2(ahead[index] + plane * kPlaneBytes);
      }
      ahead[index] += pace.step;
      read[index] = readers[index].read(number, common);
    }
    SIMD_UNROLL for (int step = 0; step < kUnitSteps; ++step) {
      tile.step(rows + step * Dot<BFloat16>::kPack, kUnitInputs, [&](int vector) {
        return read[vector / kPanelVectors].column(step, vector % kPanelVectors);
      });
    }
  }
  tile.for_each([&](int row, int vector) {
    store(sums + (row * kVectors + vector) * kLanes, tile.sums[row][vector]);
  });
}

[[gnu::flatten]] inline void multiply_compact(const MatrixShape& shape, const Product& product,
                                              int first_panel, int end_panel) {
  using RowElement = Dot<BFloat16>::RowElement;
  const int rows = static_cast<int>(product.rows), inputs = shape.inputs;
  auto* staged = static_cast<RowElement*>(
      thread_scratch(Scratch::kStaged, size_t{1} * rows * inputs * sizeof(RowElement)));
  RowElement* target = staged;
  for_each_group(rows, kCompactGroupRows, [&](int first, int count) {
    for (int input = 0; input < inputs && !product.is_staged; input += kUnitInputs) {
      for (int row = first; row < first + count; ++row, target += kUnitInputs) {
        stage_row(target, reinterpret_cast<const BFloat16*>(product.x[row]) + input, kUnitInputs);
      }
    }
  });
  const Strips<kCompactPanels> strips(first_panel, end_panel, true);
  alignas(kCacheLineBytes) float sums[kCompactSums * kLanes];
  const int units = inputs / kUnitInputs, groups = ceil_div(rows, kCompactGroupRows);
  const int64_t panel_bytes =
      static_cast<const CompactHeader*>(product.weight)->bytes / shape.panels;
  for (int strip = 0; strip < strips.count(); ++strip) {
    int group = 0;
    for_each_group(rows, kCompactGroupRows, [&](int first, int count) {
      const FetchPace pace = fetch_pace(panel_bytes, units, group++, groups);
      with_constant<kCompactGroupRows>(count, [&](auto constant) {
        multiply_units<decltype(constant)::value>(sums, staged + int64_t{first} * inputs,
                                                  product.weight, strips, strip, units, pace);
      });
      strips.write<BFloat16>(shape, product, strip, sums, first, first + count);
    });
  }
}

}  // namespace backend_plugin::ISA
