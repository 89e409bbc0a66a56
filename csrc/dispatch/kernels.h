// The functions that are compiled once per instruction set and per floating type.
//
// A header that kernels include must define no inline function outside the instruction set's
// namespace. The linker would keep one copy of such a function, perhaps one that this CPU cannot
// run.
#pragma once

#include "activation/kind.h"
#include "arithmetic/kind.h"
#include "attention/problem.h"
#include "common/dtype.h"
#include "encoder/problem.h"
#include "experts/kind.h"
#include "linear/problem.h"
#include "low_rank/problem.h"
#include "norm/kind.h"
#include "recurrent/problem.h"
#include "sampling/problem.h"
#include "sparse/problem.h"

namespace backend_plugin {

struct Kernels {
  void (*attend)(const AttentionProblem&, const AttentionTask&);
  void (*merge_attention)(const AttentionProblem&, const RowBlock&, int row, int column);
  void (*attend_encoder)(const EncoderProblem&, const EncoderTask&);
  void (*score_index)(const IndexProblem&, const IndexTask&);
  void (*rms_norm_row)(void* out, const void* x, const void* weight, void* residual, int64_t size,
                       float epsilon, float weight_offset);
  void (*layer_norm_row)(void* out, const void* x, const void* weight, const void* bias,
                         int64_t size, float epsilon);
  void (*gated_rms_norm_row)(void* out, const void* x, const void* gate, const void* weight,
                             int64_t size, float epsilon, Gating);
  void (*combine_rows)(void* out, const void* x, const void* y, int64_t size, Arithmetic);
  void (*widen_row)(float* out, const void* x, int64_t stride, int64_t size);
  void (*narrow_row)(void* out, int64_t stride, const float* x, int64_t size);
  void (*rotate_head)(void* head, const void* cos_sin, int64_t rotary_size, bool neox_style);
  void (*activation_row)(void* out, const void* x, int64_t size, Activation);
  void (*gated_activation_row)(void* out, const void* x, int64_t size, Activation);
  void (*multiply_block)(const MatrixShape&, const Product&, int first_panel, int end_panel);
  decltype(Fusion::finish) finish_fused;
  void (*dequantize_float8_row)(void* out, const char* panel, int output, const MatrixShape&);
  void (*score_experts)(float* row, int64_t size, bool softmax);
  void (*take_largest)(int32_t* places, int count, float* values, int size);
  void (*activate_expert_row)(void* row, int64_t size, ExpertActivation);
  void (*mix_rows)(void* out, const void* rows, const float* weights, int64_t row_count,
                   int64_t size);
  void (*convolve)(const ConvProblem&, const RecurrentTask&);
  void (*scan_gated_delta)(const ScanProblem&, const RecurrentTask&);
  void (*scan_delta_by_row)(const ScanProblem&, const RecurrentTask&);
  void (*scan_mamba1)(const Mamba1Problem&, const RecurrentTask&);
  void (*scan_mamba2)(const ScanProblem&, const RecurrentTask&);
  LowRankKernels low_rank;
  int staged_element_bytes;  // of the copy that multiply_block makes of its rows
};

struct KernelTable {
  Kernels by_dtype[kFloatingDTypes];
  SamplingKernels sampling;  // logits are always float32
};

// These have a table of their own, because a CPU's integer and floating-point extensions are
// independent. One with AVX-512 but no VNNI, for example, uses the AVX2 integer kernels.
struct IntegerKernels {
  void (*multiply_block)(const MatrixShape&, const Product&, int first_panel, int end_panel);
  // These two return the scale. `levels` is null for 8 bits.
  float (*round_head)(int8_t* codes, const void* head, int64_t size);
  float (*quantize_row)(int8_t* codes, int8_t* block_scales, const void* row, int64_t size,
                        const int8_t* levels);
  void (*dequantize_row)(void* out, const char* panel, int output, const MatrixShape&);
};

struct IntegerTable {
  IntegerKernels by_dtype[kFloatingDTypes];
};

// Return the kernels of the selected instruction set. `dtype` must be a floating type.
const Kernels& kernels_for(DType dtype);
const IntegerKernels& integer_kernels_for(DType dtype);
const SamplingKernels& sampling_kernels();

}  // namespace backend_plugin
