// The layout of a weight of 8-bit or 4-bit integers.
//
//   weight[output][input] =
//       scale[output] * group_scale[output][group] * (level - zero[output][group])
//
// A matrix is a run of panels of 16 outputs. A panel holds, in this order:
//
//   scales   float32 [16]
//   groups   [groups] of group_scale [16] and then int8 zero [16], as far as `Grouping` has them
//   padding  up to a multiple of 64 bytes
//   codes    [blocks][steps][16][4] bytes
//
// A block is 32 inputs, and a step is the four that one instruction multiplies. An 8-bit code is
// its level plus 128. A 4-bit code indexes `levels`, and a byte holds two steps, the earlier one
// in its low half.
//
// Rows are rounded to 8 bits, with a scale for each block. A block's products add up exactly, and
// blocks are added in order, so no batch or thread count changes a result.
#pragma once

#include <cstdint>

namespace backend_plugin {

constexpr int kBlockInputs = 32;
constexpr int kNibbleLevels = 16;

// The values are those of backend_plugin.devices.cpu.integer_packing.Grouping.
enum class Grouping { kNone, kInt8Scales, kFloat16Scales, kFloat16ScalesAndZeros };
constexpr int kGroupings = 4;

struct IntegerLayout {
  int bits;  // 0 in a weight of floats
  Grouping grouping;
  int blocks;
  int group_blocks;
  int group_bytes;
  int64_t codes_offset;
  int64_t panel_bytes;
  int8_t levels[kNibbleLevels];
};

struct RoundedBlock {
  int8_t codes[kBlockInputs];
  float scale;
  int32_t offset;  // -128 times the codes' sum, which cancels the 128 in the weights' codes
};

}  // namespace backend_plugin
