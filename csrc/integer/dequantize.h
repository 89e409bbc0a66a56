// Dequantizes one row of a weight out of its packed panel, as an embedding needs.
#pragma once

#include "integer/variants.h"

namespace backend_plugin::ISA {

template <typename T, typename Variant>
SIMD_INLINE void dequantize_blocks(T* out, const char* panel, int output,
                                   const MatrixShape& shape) {
  using Codes = typename Variant::Codes;
  const IntegerLayout& layout = shape.integers;
  const float row_scale = load_bits<float>(panel + output * sizeof(float));
  const int lane = output % kLanes;
  const Words table = biased_levels<Codes>(layout);
  const char* lines = panel + layout.codes_offset + (output - lane) * kQuadInputs;
  for (int block = 0; block < layout.blocks; ++block, lines += kBlockBytes<Variant>) {
    const int64_t group = kScalesBytes + int64_t{block} / layout.group_blocks * layout.group_bytes;
    const GroupPlace place{panel, group, output - lane};
    const float scale = row_scale * Variant::scale(place, layout, block)[lane];
    float zero = 0, minimum = 0;
    if constexpr (Variant::kMayHaveZeros) {
      if (layout.grouping == Grouping::kFloat16ScalesAndZeros) zero = Variant::zero(place)[lane];
    } else if constexpr (Variant::kHasMinimums) {
      minimum = row_scale * Variant::minimum(place, layout, block)[lane];
    }
    int8_t levels[Variant::kInputs];
    for (int index = 0; index < Variant::kInputs; index += kQuadInputs) {
      store_bits(levels + index, Codes::read(lines, index / kQuadInputs, table)[lane]);
    }
    for (int8_t& level : levels) level = static_cast<int8_t>(level - Codes::kBias);
    const int first = block * Variant::kInputs;
    for_each_vector(lesser(Variant::kInputs, shape.inputs - first), [&](int64_t at, int count) {
      store(out + first + at, (load(levels + at) - zero) * scale - minimum, count);
    });
  }
}

template <typename T>
[[gnu::flatten]] void dequantize_row(void* out, const char* panel, int output,
                                     const MatrixShape& shape) {
  with_variant(shape.integers, [&](auto variant) {
    dequantize_blocks<T, decltype(variant)>(static_cast<T*>(out), panel, output, shape);
  });
}

}  // namespace backend_plugin::ISA
