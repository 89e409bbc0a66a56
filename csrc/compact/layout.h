// The compact format, which stores bfloat16 weights in 12 bits each without loss. Decoding is bound
// by memory bandwidth, and reads a quarter fewer bytes this way. docs/ops.md draws the layout.
//
// The high byte of a bfloat16 holds its sign and seven bits of its exponent. Nearly all weights of
// a matrix have one of 16 common high bytes, so a 4-bit index can replace that byte.
//
// A panel is stored as units. A unit holds 8 inputs of the panel's 16 outputs, which are four
// k-steps of the plain layout, in planes of 64 bytes:
//
//   planes 0 and 1  the low bytes of inputs 0 to 3, and of inputs 4 to 7
//   plane 2         the indices for plane 0 in the low four bits, and for plane 1 in the high four
//
// A unit with any other high byte is called wide. It stores the high bytes themselves, in planes 2
// and 3.
//
// A plane is ordered as [4 quarters of the panel][2 k-steps][4 outputs][2 inputs]. SIMD byte
// interleaves work within each 16 bytes, and in this order one of them yields a plain k-step.
//
// A matrix is a CompactHeader, an index and the panels. For each panel, the index has a 64-bit word
// with the panel's offset, and then words with one bit per unit, which is set if the unit is wide.
#pragma once

#include <cstdint>

namespace backend_plugin {

// Eight inputs of 16 outputs are 128 weights, whose 4-bit indices fill exactly one plane.
constexpr int kUnitInputs = 8;
// A plane is one cache line, and one AVX-512 vector.
constexpr int kPlaneBytes = 64;
// A byte shuffle instruction looks up a table of this size.
constexpr int kCommonBytes = 16;
// The index has one bit for each unit.
constexpr int kUnitsPerWord = 64;

struct CompactHeader {
  int64_t bytes;  // of the whole matrix
  int64_t outputs;
  int64_t inputs;
  int64_t panel_words;  // in the index
  uint8_t common[kCommonBytes];
};

}  // namespace backend_plugin
