// One thread's share of a GEMM on integer weights: a block of rows times a range of panels.
//
// The rows are quantized to 8 bits once, and stay in the L2 cache. Each strip is multiplied with
// every row group, over the whole of K, while the next strip is prefetched.
#pragma once

#include "integer/tile.h"
#include "simd/rounding.h"
#include "simd/transpose.h"

namespace backend_plugin::ISA {

constexpr int kIntegerGroupRows = lesser(kMaxGroupRows, kQuadSums / kPanelVectors);

// Quantizes up to kLanes blocks of a row, symmetrically, as round_to_bytes would each. It reduces
// them all at once, with a lane for each, which takes a third of the shuffles.
template <typename T, int kInputs>
SIMD_INLINE void round_blocks(RoundedBlock<kInputs>* blocks, int stride, const T* x, int count,
                              int offset_factor) {
  constexpr int kVectors = kInputs / kLanes;
  Words parts[kLanes] = {};
  for (int block = 0; block < count; ++block) {
    SIMD_UNROLL for (int vector = 0; vector < kVectors; ++vector) {
      const Words magnitude = (Words)load(x + block * kInputs + vector * kLanes) & 0x7fffffff;
      parts[block] = vector == 0 ? magnitude : larger_magnitude(parts[block], magnitude);
    }
  }
  const Vec raw =
      (Vec)reduce_each(parts, [](Words a, Words b) { return larger_magnitude(a, b); }) / 127;
  const Vec scales = raw < kSmallestNormal ? splat(kSmallestNormal) : raw;
  for (int block = 0; block < count; ++block) {
    Words sum{};
    SIMD_UNROLL for (int vector = 0; vector < kVectors; ++vector) {
      const Words codes =
          whole_numbers(load(x + block * kInputs + vector * kLanes) / scales[block]);
      store_bits(blocks[block * stride].codes + vector * kLanes, low_bytes(codes));
      sum += codes;
    }
    parts[block] = sum;
  }
  const Words sums = reduce_each(parts, [](Words a, Words b) { return a + b; });
  const Ints offsets = scales < __builtin_inff() ? (Ints)(sums * -offset_factor) : Ints{};
  for (int block = 0; block < count; ++block) {
    blocks[block * stride].scale = scales[block];
    blocks[block * stride].offset = offsets[block];
  }
}

// Quantizes one row of activations. Its blocks are stored `stride` apart, between those of the
// other rows in its group.
template <typename T, int kInputs>
[[gnu::noinline, gnu::flatten]] void round_row(RoundedBlock<kInputs>* blocks, int stride,
                                               const T* x, int inputs, int offset_factor) {
  const int whole = inputs / kInputs;
  for (int block = 0; block < whole; block += kLanes) {
    round_blocks(blocks + int64_t{block} * stride, stride, x + block * kInputs,
                 lesser(kLanes, whole - block), offset_factor);
  }
  if (whole * kInputs < inputs) {
    T padded[kInputs] = {};
    __builtin_memcpy(padded, x + whole * kInputs, (inputs - whole * kInputs) * sizeof(T));
    round_blocks(blocks + int64_t{whole} * stride, stride, padded, 1, offset_factor);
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
            sums, rounded + int64_t{row} * layout.blocks, strip, layout, ahead, nullptr);
      });
      strips.template write<T>(shape, product, index, sums, row, row + count, &strip);
      ahead.offset += share;
    });
  }
}

// For many rows. It unpacks each strip once, and pads the last row group to full size.
template <typename T, typename Variant>
void unpack_and_multiply(const MatrixShape& shape, const Product& product, int first_panel,
                         int end_panel) {
  using Block = RoundedBlock<Variant::kInputs>;
  constexpr int kRows = kHasMatrixUnit ? kMatrixRows : kIntegerGroupRows;
  constexpr int kPanels = lesser(kMaxIntegerStripPanels, kQuadSums / kPanelVectors / kRows);
  const IntegerLayout& layout = shape.integers;
  const int rows = static_cast<int>(product.rows), groups = ceil_div(rows, kRows);
  const int64_t blocks = layout.blocks, group_bytes = kRows * blocks * sizeof(Block);
  auto* rounded = static_cast<Block*>(thread_scratch(Scratch::kStaged, groups * group_bytes));
  if (!product.is_staged) {
    if (rows % kRows) __builtin_memset(rounded + (groups - 1) * kRows * blocks, 0, group_bytes);
    for (int row = 0; row < rows; ++row) {
      round_row(rounded + row / kRows * kRows * blocks + row % kRows, kRows,
                reinterpret_cast<const T*>(product.x[row]), shape.inputs,
                kOffsetFactor<typename Variant::Codes>);
    }
  }
  auto* unpacked = static_cast<char*>(
      thread_scratch(Scratch::kKernel, blocks * kPanels * kBlockBytes<Unpacked<Variant>>));
  const MatrixUnit unit(Variant::kInputs / kQuadInputs, Variant::kInputs / kQuadInputs);
  const Strips<kPanels> strips(first_panel, end_panel, false);
  const int64_t share = layout.panel_bytes / groups;
  alignas(kCacheLineBytes) float sums[kRows * kPanels * kPanelOutputs];
  for (int index = 0; index < strips.count(); ++index) {
    const Strip strip = strips.at(index, product.weight, layout.panel_bytes);
    const Strip next = strips.at(index + 1, product.weight, layout.panel_bytes);
    unpack_strip<Variant, kPanels>(unpacked, strip, layout);
    Lookahead ahead{next, 0, (share + blocks - 1) / blocks};
    for (int row = 0; row < rows; row += kRows, ahead.offset += share) {
      const int end = lesser(row + kRows, rows);
      strips.template fetch_outputs<T>(product, index, row, end);
      IntegerTile<Unpacked<Variant>, kRows, kPanels>::multiply(sums, rounded + row * blocks, strip,
                                                               layout, ahead, unpacked);
      strips.template write<T>(shape, product, index, sums, row, end, &strip);
    }
  }
}

template <typename T, typename Variant>
void round_and_multiply(const MatrixShape& shape, const Product& product, int first_panel,
                        int end_panel) {
  // Unpacking pays from six row groups, and sooner if it opens the way to matrix instructions. The
  // integer sums are exact, so both ways give the same bits.
  constexpr bool kHasMatrices = kHasMatrixUnit || kHasSquares;
  if constexpr (Variant::Codes::kBits < 8 || kSignedQuads || kHasMatrices) {
    if (product.rows >= (kHasMatrices ? 12 : 6 * kIntegerGroupRows)) {
      return unpack_and_multiply<T, Variant>(shape, product, first_panel, end_panel);
    }
  }
  using Block = RoundedBlock<Variant::kInputs>;
  const int64_t blocks = shape.integers.blocks;
  auto* rounded =
      static_cast<Block*>(thread_scratch(Scratch::kStaged, product.rows * blocks * sizeof(Block)));
  for_each_group(static_cast<int>(product.rows), kIntegerGroupRows, [&](int first, int count) {
    for (int row = 0; row < count && !product.is_staged; ++row) {
      round_row(rounded + first * blocks + row, count,
                reinterpret_cast<const T*>(product.x[first + row]), shape.inputs,
                kOffsetFactor<typename Variant::Codes>);
    }
  });
  with_constant<kIntegerGroupRows>(static_cast<int>(product.rows), [&](auto rows) {
    constexpr int kPanels =
        lesser(kMaxIntegerStripPanels, strip_panels(kQuadSums, decltype(rows)::value));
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
