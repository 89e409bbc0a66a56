// The layout of a packed weight, and what the linear ops hand to their kernel.
//
// A plain matrix of [outputs, inputs] is a run of panels of 16 outputs, each
// [depth / pack][16][pack]. `depth` is `inputs` rounded up to an even number, and `pack` is 2 for
// bfloat16 and 1 otherwise. Zeros fill what the matrix leaves empty. compact/layout.h and
// integer/layout.h have smaller forms.
//
// Each output adds its products in the order of the inputs, and then its bias. No blocking, batch
// or thread count changes that order.
#pragma once

#include "common/dtype.h"
#include "integer/layout.h"

namespace backend_plugin {

constexpr int kPanelOutputs = 16;
constexpr int kMaxStripPanels = 4;  // side by side in a register tile
constexpr int kMaxGroupRows = 6;    // in a register tile

struct MatrixShape {
  int outputs;
  int inputs;
  int panels;
  int depth;
  bool compact;
  IntegerLayout integers;
};

// out[row] = weight . x[row] + bias
struct Product {
  const void* weight;
  const void* bias;  // or null
  const char* const* x;
  char* const* out;
  int64_t rows;
};

}  // namespace backend_plugin
