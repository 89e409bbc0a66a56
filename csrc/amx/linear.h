// AMX's micro-kernel for bfloat16 weights: up to 32 rows times two panels, over one chunk of K.
#pragma once

#include "amx/tiles.h"
#include "linear/strip.h"

namespace backend_plugin::ISA {

constexpr int kMatrixGroupRows = 2 * kMatrixRows, kMatrixPanels = 2;
static_assert(kMatrixGroupRows <= kMaxEpilogueRows);

// Adds to sums[row][panel][16], as multiply_chunk does. It takes the rows in whole tiles, so both
// `rows` and `sums` need room for that. The rows must be padded with zeros to kMatrixDepth.
template <int kRowTiles>
[[gnu::noinline, gnu::flatten]] void multiply_matrices(float* sums, bool fresh,
                                                       const BFloat16* rows, int64_t row_stride,
                                                       const Strip& strip, int depth,
                                                       const Lookahead& ahead) {
  constexpr int kInputBytes = kPanelOutputs * sizeof(BFloat16), kPairs = kMatrixDepth / 2;
  constexpr int64_t kSumsStride = kMatrixPanels * kPanelOutputs * sizeof(float);
  const auto for_each_tile_of_sums = [&](const auto& body) {
    body(Matrix<0>{}, sums);
    body(Matrix<1>{}, sums + kPanelOutputs);
    if constexpr (kRowTiles == 2) {
      body(Matrix<2>{}, sums + kMatrixRows * kMatrixPanels * kPanelOutputs);
      body(Matrix<3>{}, sums + (kMatrixRows * kMatrixPanels + 1) * kPanelOutputs);
    }
  };
  for_each_tile_of_sums(
      [&](auto tile, float* at) { fresh ? tile.zero() : tile.load(at, kSumsStride); });
  alignas(kCacheLineBytes) char padded[kMatrixPanels][kMatrixDepth * kInputBytes];
  int64_t fetched = ahead.offset, wanted = fetched;
  for (int input = 0; input < depth; input += kMatrixDepth) {
    for (wanted += kPairs * ahead.step; fetched < wanted; fetched += kCacheLineBytes) {
      SIMD_UNROLL for (int panel = 0; panel < kMatrixPanels; ++panel) {
        fetch_into_l2(ahead.strip.panels[panel] + fetched);
      }
    }
    const char* pieces[kMatrixPanels];
    for (int panel = 0; panel < kMatrixPanels; ++panel) {
      pieces[panel] = strip.panels[panel] + input * kInputBytes;
      // What follows a panel may be a NaN, which the rows' zeros would not cancel.
      if (depth - input < kMatrixDepth) {
        __builtin_memset(padded[panel], 0, sizeof padded[panel]);
        __builtin_memcpy(padded[panel], pieces[panel], (depth - input) * kInputBytes);
        pieces[panel] = padded[panel];
      }
    }
    Matrix<4> upper;
    Matrix<6> left;
    Matrix<7> right;
    upper.load(rows + input, row_stride * sizeof(BFloat16));
    left.load(pieces[0], kMatrixRowBytes);
    Matrix<0>::add_bfloat16(upper, left);
    right.load(pieces[1], kMatrixRowBytes);
    Matrix<1>::add_bfloat16(upper, right);
    if constexpr (kRowTiles == 2) {
      Matrix<5> lower;
      lower.load(rows + kMatrixRows * row_stride + input, row_stride * sizeof(BFloat16));
      Matrix<2>::add_bfloat16(lower, left);
      Matrix<3>::add_bfloat16(lower, right);
    }
  }
  for_each_tile_of_sums([&](auto tile, float* at) { tile.store(at, kSumsStride); });
}

}  // namespace backend_plugin::ISA
