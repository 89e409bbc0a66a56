// The GEMM's micro-kernels, as each instruction set runs them for one row and for many. Each
// function has a constant beside it, with the multiply-adds in one turn of its loop.
#include <cstdint>

// Inlining the integer kernel lets the compiler drop its branches for other formats.
#define noinline always_inline
#include "integer/kernel.h"
#include "linear/tile.h"

using namespace backend_plugin;
using namespace backend_plugin::ISA;

template <typename Variant, int kRows, int kPanels>
SIMD_INLINE void integers(float* sums, const RoundedBlock<kBlockInputs>* rows, const Strip& strip,
                          int blocks, const char* unpacked) {
  const IntegerLayout layout{8, Grouping::kInt8Scales, kBlockInputs, blocks, 1, kPanelOutputs};
  IntegerTile<Variant, kRows, kPanels>::multiply(sums, rows, strip, layout, {strip, 0, 0},
                                                 unpacked);
}

using Bytes8 = CommonVariant<ByteCodes>;
using Element = Dot<BFloat16>::RowElement;
constexpr int kBlock = kBlockInputs * kPanelOutputs, kPair = 2 * kPanelOutputs;

extern "C" {

extern const int int8_one_row_work = kStreamingPanels * kBlock;
void int8_one_row(float* sums, const RoundedBlock<kBlockInputs>* rows, const Strip& strip,
                  int blocks) {
  integers<Bytes8, 1, kStreamingPanels>(sums, rows, strip, blocks, nullptr);
}

extern const int int8_many_rows_work = kIntegerGroupRows * kBlock;
void int8_many_rows(float* sums, const RoundedBlock<kBlockInputs>* rows, const Strip& strip,
                    int blocks, const char* unpacked) {
  constexpr int kRows = kIntegerGroupRows;
  if constexpr (kSignedQuads || kHasSquares) {
    integers<Unpacked<Bytes8>, kRows, 1>(sums, rows, strip, blocks, unpacked);
  } else {
    integers<Bytes8, kRows, 1>(sums, rows, strip, blocks, nullptr);
  }
}

extern const int bfloat16_one_row_work = kStreamingPanels * kPair;
void bfloat16_one_row(float* sums, const Element* rows, const Strip& strip, int depth, bool fresh) {
  multiply_chunk<BFloat16, 1, kStreamingPanels>(sums, fresh, rows, strip, depth, {strip, 0, 64});
}

// Without instructions for bfloat16, the weights have been widened to float32.
extern const int bfloat16_many_rows_work = kGroupRows * (kHasSquares ? 2 * kPair : kPair / 2);
void bfloat16_many_rows(float* sums, const Element* rows, const Strip& strip, int depth,
                        bool fresh) {
#ifdef SIMD_HAS_SQUARES
  multiply_chunk_in_squares<kGroupRows>(sums, fresh, rows, strip.panels[0], depth, {strip, 0, 64});
#else
  multiply_chunk<Element, kGroupRows, 1>(sums, fresh, rows, strip, depth, {strip, 0, 64});
#endif
}
}
