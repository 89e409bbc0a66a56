// bfloat16 weights in 12 bits each, with no loss. A step that waits for memory reads a quarter
// less.
//
// A weight's high byte is its sign and most of its exponent, and nearly all of a matrix's weights
// share 16 such bytes. A unit is 8 inputs of a panel, which is four steps of linear/problem.h:
//
//   low bytes   [2][64]
//   high bytes  [64] pairs of 4-bit indices into the 16, one for each half of the low bytes;
//               or, in a wide unit, which has a rarer one among them, [2][64] as they are
//
// Each 64 hold two steps as [4 quarters of the panel][2 steps][4 outputs][2 inputs], so that
// interleaving low and high bytes within each 16 gives a step back.
//
// A matrix is a CompactHeader, an index and the panels. The index has 64-bit words for each panel:
// where it starts, and then a bit for each unit, set if the unit is wide.
#pragma once

#include <cstdint>

namespace backend_plugin {

constexpr int kUnitInputs = 8;
constexpr int kPlaneBytes = 64;
constexpr int kCommonBytes = 16;
constexpr int kUnitsPerWord = 64;

struct CompactHeader {
  int64_t bytes;  // of the whole matrix
  int64_t outputs;
  int64_t inputs;
  int64_t panel_words;  // in the index
  uint8_t common[kCommonBytes];
};

}  // namespace backend_plugin
