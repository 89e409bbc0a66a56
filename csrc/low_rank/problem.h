// The layout of a LoRA adapter's factors, and what add_low_rank hands to its kernels.
//
// An adapter adds B (A x) to each part of a linear layer's outputs. The first product is called the
// shrink, the second the expand, and A x the inner row. A slot holds these matrices one after
// another, each in the plain layout of linear/problem.h:
//
//   the A of all parts, stacked   [the sum of the ranks, depth]
//   the B of each part            [the part's outputs, its rank]
//
// Every rank is even, so that no part starts inside a pair of bfloat16. A part of rank 0 takes no
// room, and a low rank leaves the end of the slot unused, so one adapter is one sequential read.
#pragma once

#include <cstdint>

namespace backend_plugin {

// A has so few outputs that a single chain of sums would leave the kernel waiting for each addition
// to finish. The k-steps therefore go to this many chains in turn, which are added at the end.
constexpr int kShrinkChains = 2;
// `depth` is the number of inputs, rounded up so that each chain gets whole pairs.
constexpr int kLowRankDepthMultiple = 2 * kShrinkChains;

struct LowRankShape {
  int inputs;
  int depth;
  int parts;
  const int32_t* part_outputs;
};

// Some tokens of one adapter. Rows are given by their addresses, as they may lie anywhere.
struct LowRankBlock {
  const void* factors;
  const int32_t* ranks;  // of each part
  const char* const* x;
  char* const* out;
  int rows;
  int inner_panels;
  // Room for [rows][inner_panels * 16] floats. The shrink fills it in the form that the expand
  // multiplies, which may take less.
  void* inner;
};

// Each computes a range of panels. Those of the expand are numbered through all the parts.
struct LowRankKernels {
  void (*shrink)(const LowRankShape&, const LowRankBlock&, int first_panel, int end_panel);
  void (*expand)(const LowRankShape&, const LowRankBlock&, int first_panel, int end_panel);
};

}  // namespace backend_plugin
