// The layout of a weight of 8-bit, 6-bit or 4-bit integers, which docs/ops.md draws.
//
//   weight[output][input] =
//       scale[output] * (group_scale[output][group] * (level - zero[output][group])
//                        - minimum[output][group])
//
// A matrix is a run of panels of 16 outputs. A panel holds, in this order:
//
//   scales   float32 [16]
//   groups   for each group, the arrays of 16 that its `Grouping` lists
//   factors  for each superblock, a float16 [16] for each array of a group; GGUF only
//   padding  up to a multiple of 64 bytes
//   codes    [blocks][k-steps][16][4] bytes
//
// A block is 32 inputs, and a k-step is the four of them that one dot instruction multiplies. An
// 8-bit code is its level plus 128, because VNNI takes one operand unsigned. A 4-bit code is an
// index into `levels`. A byte then holds two k-steps, with the earlier one in its low four bits. A
// 6-bit code is its level plus 32, and a block is 16 inputs. Its first three k-steps take the low
// six bits of three lines, whose high two bits hold the fourth, from its lowest bits up.
//
// Activations are quantized to 8 bits, with a scale for each block. A block's products add up
// exactly in integers, and the blocks are added in order, so no batch or thread count changes a
// result.
#pragma once

#include <cstdint>

namespace backend_plugin {

// This is the smallest group size in common use, so a block never straddles two groups.
constexpr int kBlockInputs = 32;
// NVFP4 and Q6_K have smaller groups, and so smaller blocks.
constexpr int kShortBlockInputs = 16;
// A superblock has a float16 factor for its groups' scales, and one for any minimums.
constexpr int kSuperblockInputs = 256;
constexpr int kFactorsBytes = 16 * 2;
constexpr int kNibbleLevels = 16;
// Twice an E2M1 float lies between -12 and 12.
constexpr int kFloat4LevelBits = 5;

// What is stored for each group of inputs. The values are those of Python's
// core.quantized.Grouping.
enum class Grouping : int32_t {
  kNone,
  kInt8Scales,
  kFloat16Scales,
  kFloat16ScalesAndZeros,  // the zero points are int8
  // The rest each belong to one format, and a group is one block.
  kPowersOfTwo,        // MXFP4: a scale is 2^(byte - 127)
  kFloat8Scales,       // NVFP4: a scale is an E4M3 value divided by 256
  kScalesAndMinimums,  // GGUF's Q4_K: two int8, each times its superblock's factor
  kSuperblockScales,   // GGUF's Q6_K: an int8 times its superblock's factor
};

struct IntegerLayout {
  int bits;
  Grouping grouping;
  int block_inputs;
  int blocks;              // in a row
  int group_blocks;        // in a group
  int group_bytes;         // of one group's scales and zero points in a panel
  int64_t factors_offset;  // from the panel's start
  int64_t codes_offset;    // the same
  int64_t panel_bytes;
  int8_t levels[kNibbleLevels];
  int level_bits;    // of the narrowest signed integer that holds every level
  bool consecutive;  // whether each level is one more than the last
};

// One block of a row of activations, quantized to 8 bits.
template <int kInputs>
struct RoundedBlock {
  int8_t codes[kInputs];
  float scale;
  int32_t offset;  // a multiple of the codes' sum, which cancels a bias in the weights' codes
};

}  // namespace backend_plugin
