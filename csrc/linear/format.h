// The `format` argument of the ops on packed weights, which says how a weight is stored.
#pragma once

#include <cstdint>

#include "integer/layout.h"

namespace backend_plugin {

// backend_plugin/devices/cpu/weight_format.py mirrors this enum and the struct below.
enum class FormatTag : int32_t {
  kPlain,    // the activations' own dtype; see linear/problem.h
  kCompact,  // bfloat16 in 12 bits; see compact/layout.h
  kInt8,     // see integer/layout.h
  kInt4,     // the same
  kFloat8,   // see float8/layout.h
  kInt6,     // see integer/layout.h
};

// An op receives the bytes of this struct as an int8 tensor. Unlike a torch custom class, a tensor
// passes through torch's stable ABI, a replay and the test runners alike.
struct WeightFormat {
  FormatTag tag;
  Grouping grouping = Grouping::kNone;
  int32_t group_size = 0;             // the inputs that share a scale
  int8_t levels[kNibbleLevels] = {};  // the value of each 4-bit code
};

}  // namespace backend_plugin
