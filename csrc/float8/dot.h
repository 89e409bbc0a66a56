// Decodes weights of 8-bit floats for the floating-point GEMM, and applies their scales.
#pragma once

#include "linear/strip.h"
#include "simd/float8.h"
#include "simd/tile.h"

namespace backend_plugin::ISA {

// One code of a weight that multiplies rows of `RowElement`, which is float or BFloat16.
template <typename RowElement>
struct Float8 {
  uint8_t bits;
};

template <typename Element>
struct Dot<Float8<Element>> {
  static constexpr int kPack = 2, kParts = kPack / Dot<Element>::kPack;
  using RowElement = Element;
  using Column = Halves;

  SIMD_INLINE static Column load_column(const void* source) { return load_bits<Halves>(source); }
  SIMD_INLINE static auto part(Column column, int index) {
    return part_of(index, [&](int at) { return from_high_float8(at == 0 ? column << 8 : column); });
  }
  // value(0) and value(1) are the weights of the k-step's two inputs.
  template <typename Values>
  SIMD_INLINE static auto part_of([[maybe_unused]] int index, const Values& value) {
    if constexpr (kParts == 2) {
      return value(index);
    } else {
      // A value has four significant bits, so the upper half of its float32 is its bfloat16.
      return (Words)value(0) >> 16 | (Words)value(1);
    }
  }
  template <typename Part>
  SIMD_INLINE static Vec add(const RowElement* row, Part part, Vec sum) {
    return Dot<RowElement>::add(row, part, sum);
  }
};

// Adds one vector of a group's sums to sums[row][panel][16], which start from zero if `fresh`.
template <int kPanels>
SIMD_INLINE void add_scaled(float* sums, bool fresh, int row, int vector, Vec unscaled,
                            const Strip& scales) {
  const char* panel = scales.panels[vector / kPanelVectors];
  const auto scale = load_bits<Vec>(panel + vector % kPanelVectors * sizeof(Vec));
  float* sum = sums + row * kPanels * kPanelOutputs + vector * kLanes;
  store(sum, fma(unscaled, scale, fresh ? Vec{} : load(sum)));
}

// The same for all of a group's sums, which are laid out like `sums`.
template <int kPanels>
[[gnu::noinline, gnu::flatten]] void add_group(float* sums, bool fresh, const float* unscaled,
                                               int rows, const Strip& scales) {
  for (int row = 0; row < rows; ++row) {
    SIMD_UNROLL for (int vector = 0; vector < kPanels * kPanelVectors; ++vector) {
      add_scaled<kPanels>(sums, fresh, row, vector, load(unscaled), scales);
      unscaled += kLanes;
    }
  }
}

template <typename T>
[[gnu::flatten]] void dequantize_float8_row(void* out, const char* panel, int output,
                                            const MatrixShape& shape) {
  const Float8Layout& layout = shape.float8;
  for_each_vector(shape.inputs, [&](int64_t first, int count) {
    const char* group = panel + first / layout.group_size * layout.group_bytes;
    Halves codes{};
    for (int lane = 0; lane < count; ++lane) {
      const int64_t input = (first + lane) % layout.group_size;
      const int64_t at = (input / 2 * kPanelOutputs + output) * 2 + input % 2;
      codes[lane] = load_bits<uint8_t>(group + kScalesBytes + at) << 8;
    }
    const float scale = load_bits<float>(group + output * sizeof(float));
    store(static_cast<T*>(out) + first, from_high_float8(codes) * scale, count);
  });
}

}  // namespace backend_plugin::ISA
