// One thread's share of a GEMM on integer weights: a block of rows times a range of panels.
//
// The rows are quantized to 8 bits once, and stay in the L2 cache. Each strip is multiplied with
// every row group, over the whole of K, while the next strip is prefetched.
#pragma once

#include "integer/tile.h"
#include "simd/rounding.h"

namespace backend_plugin::ISA {

constexpr int kIntegerGroupRows = lesser(kMaxGroupRows, kQuadSums / kPanelVectors);
// Each output needs two registers, an integer sum and a float32 total. Six rows by two panels thus
// take the 24 that AVX-512 can spare, and a wider tile would spill.
constexpr int kIntegerPanels = 2;

// Quantizes one row of activations. Its blocks are stored `stride` apart, between those of the
// other rows in its group.
template <typename T, int kInputs>
[[gnu::noinline, gnu::flatten]] void round_row(RoundedBlock<kInputs>* block, int stride, const T* x,
                                               int inputs, int offset_factor) {
  const auto round = [&](const T* source) {
    const Rounding rounding = round_to_bytes(block->codes, source, kInputs);
    block->scale = rounding.scale;
    block->offset = -offset_factor * rounding.sum;
  };
  for (; inputs >= kInputs; inputs -= kInputs, x += kInputs, block += stride) round(x);
  if (inputs > 0) {
    T padded[kInputs] = {};
    __builtin_memcpy(padded, x, inputs * sizeof(T));
    round(padded);
  }
}

template <typename T, typename Variant, int kPanels>
void multiply_strips(const MatrixShape& shape, const Product& product,
                     const RoundedBlock<Variant::kInputs>* rounded, int first_panel,
                     int end_panel) {
  constexpr int kMostRows = lesser(kIntegerGroupRows, kQuadSums / kPanelVectors / kPanels);
  const IntegerLayout& layout = shape.integers;
  const int rows = static_cast<int>(product.rows), groups = ceil_div(rows, kIntegerGroupRows);
  const bool streaming = rows <= kStreamingRows;
  const Strips<kPanels> strips(first_panel, end_panel, streaming);
  const int64_t share = layout.panel_bytes / groups;
  const int64_t step = (share + layout.blocks - 1) / layout.blocks;
  alignas(kCacheLineBytes) float sums[kMostRows * kPanels * kPanelOutputs];
  for (int index = 0; index < strips.count(); ++index) {
    const Strip strip = strips.at(index, product.weight, layout.panel_bytes);
    const Strip next = strips.at(index + 1, product.weight, layout.panel_bytes);
    // When streaming, the prefetches run on into the next panel, and so cover its scales as well.
    Lookahead ahead = streaming ? Lookahead{strip, layout.codes_offset + kStreamLeadBytes, step}
                                : Lookahead{next, 0, step};
    for_each_group(rows, kIntegerGroupRows, [&](int row, int count) {
      strips.template fetch_outputs<T>(product, index, row, row + count);
      with_constant<kMostRows>(count, [&](auto constant) {
        IntegerTile<Variant, decltype(constant)::value, kPanels>::multiply(
            sums, rounded + int64_t{row} * layout.blocks, strip, layout, ahead);
      });
      strips.template write<T>(shape, product, index, sums, row, row + count, &strip);
      ahead.offset += share;
    });
  }
}

template <typename T, typename Variant>
void round_and_multiply(const MatrixShape& shape, const Product& product, int first_panel,
                        int end_panel) {
  using Block = RoundedBlock<Variant::kInputs>;
  const int64_t blocks = shape.integers.blocks;
  auto* rounded =
      static_cast<Block*>(thread_scratch(Scratch::kKernel, product.rows * blocks * sizeof(Block)));
  for_each_group(static_cast<int>(product.rows), kIntegerGroupRows, [&](int first, int count) {
    for (int row = 0; row < count; ++row) {
      round_row(rounded + first * blocks + row, count,
                reinterpret_cast<const T*>(product.x[first + row]), shape.inputs,
                kOffsetFactor<typename Variant::Codes>);
    }
  });
  with_constant<kIntegerGroupRows>(static_cast<int>(product.rows), [&](auto rows) {
    constexpr int kPanels = lesser(kIntegerPanels, strip_panels(kQuadSums, decltype(rows)::value));
    multiply_strips<T, Variant, kPanels>(shape, product, rounded, first_panel, end_panel);
  });
}

template <typename T>
void multiply_integer_block(const MatrixShape& shape, const Product& product, int first_panel,
                            int end_panel) {
  with_variant(shape.integers, [&](auto variant) {
    round_and_multiply<T, decltype(variant)>(shape, product, first_panel, end_panel);
  });
}

}  // namespace backend_plugin::ISA
