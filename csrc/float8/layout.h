// The layout of a weight of 8-bit floats (E4M3), which docs/ops.md draws.
//
//   weight[output][input] = scale[output][group] * value(code) / 256
//
// A matrix is a run of panels of 16 outputs, and a panel is a run of groups of inputs. A group
// holds, in this order:
//
//   scales  float32 [16]
//   codes   [group size / 2][16][2] bytes
//
// The last group is padded with zeros. The kernel decodes a code by moving its bits into a float16,
// whose exponent bias is larger by 8. That is where the factor of 256 comes from.
//
// The activations are not quantized. Each group's products are added in the order of the inputs,
// and the groups are scaled and added in order, so no batch or thread count changes a result.
#pragma once

#include <cstdint>

namespace backend_plugin {

// The GEMM takes one group as one chunk of K, so this is the size of its smallest chunk.
constexpr int kMaxFloat8Group = 256;

struct Float8Layout {
  int group_size;
  int group_bytes;
  int64_t panel_bytes;
};

}  // namespace backend_plugin
