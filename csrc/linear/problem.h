// The plain layout of a packed weight, and the description of a GEMM that the ops hand to a kernel.
//
// In GEMM terms the rows of activations are M, the outputs are N and the inputs are K. A weight of
// [outputs, inputs] is stored as a run of panels. A panel holds 16 outputs, laid out as [depth /
// pack][16][pack], so that the micro-kernel reads it from start to end. `depth` is `inputs` rounded
// up to an even number. `pack` is 2 for bfloat16, whose dot instruction takes pairs, and 1
// otherwise. The padding is zeros. The files layout.h in compact/, integer/ and float8/
// describe the other formats, and docs/ops.md draws them all.
//
// Each output adds its products in the order of the inputs, and then its bias. No blocking, batch
// or thread count changes that order, which gives batch invariance.
#pragma once

#include "activation/kind.h"
#include "common/dtype.h"
#include "float8/layout.h"
#include "linear/format.h"

namespace backend_plugin {

// Sixteen float32 sums fill one AVX-512 vector, and a whole number of vectors on every other
// instruction set. One k-step of a bfloat16 panel is then exactly one cache line.
constexpr int kPanelOutputs = 16;
// The size of a float32 scale for each output of a panel.
constexpr int kScalesBytes = kPanelOutputs * sizeof(float);
// The largest register tile is 6 rows by 4 panels. Its sums take 24 of AVX-512's 32 registers, and
// leave the rest for the operands.
constexpr int kMaxStripPanels = 4;
constexpr int kMaxGroupRows = 6;
// With integer weights each output needs two registers, an integer sum and a float32 total.
constexpr int kMaxIntegerStripPanels = 2;

struct MatrixShape {
  int outputs;
  int inputs;
  int panels;
  int depth;
  FormatTag format;
  bool has_integers;  // whether the format is kInt8, kInt6 or kInt4
  int staging_bytes;  // how much of the L2 cache a thread's copy of its rows may take
  int staged_element_bytes;
  IntegerLayout integers;  // only if it has integers
  Float8Layout float8;     // only for kFloat8
};

struct Product;

// What becomes of a GEMM's results on their way to `out`, after they are rounded to its dtype.
struct Fusion {
  enum Kind {
    kActivate,
    kGate,  // multiplies them by the activation of the operand
    kAdd    // adds the operand
  } kind;
  Activation activation;
  int first_output;  // the one of the matrix that goes to the start of a row of `out`
  // Takes the results for `count` adjacent outputs, as [row - first_row][kMaxEpilogueOutputs]. It
  // comes from the same table of kernels as the op that it stands in for, whichever table has the
  // GEMM, and so gives that op's bits.
  void (*finish)(const Product&, const void* results, int first, int count, int first_row,
                 int end_row);
};
// The most rows and outputs that a micro-kernel hands to its epilogue at once.
constexpr int kMaxEpilogueRows = 32, kMaxEpilogueOutputs = kMaxStripPanels * kPanelOutputs;

// One GEMM: out[row] = weight . x[row] + bias. Rows are given by their addresses, so that an expert
// can take its tokens from anywhere in the batch.
struct Product {
  const void* weight;
  const void* bias;  // or null
  const char* const* x;
  char* const* out;
  int64_t rows;
  // Whether this thread's last task had the same rows, so that Scratch::kStaged still holds them.
  bool is_staged = false;
  const Fusion* fusion = nullptr;
  const char* const* operand = nullptr;  // of the fusion, with the shape of `out`; it may be `out`
};

}  // namespace backend_plugin
