// This file is compiled once per instruction set. The macro ISA names the set's namespace, and
// ISA_HEADER its header in simd/.
#include "activation/kernel.h"
#include "arithmetic/kernel.h"
#include "attention/kernel.h"
#include "dispatch/kernels.h"
#include "encoder/kernel.h"
#include "experts/kernel.h"
#include "experts/routing.h"
#include "linear/fusion.h"
#include "linear/kernel.h"
#include "low_rank/kernel.h"
#include "norm/kernel.h"
#include "recurrent/conv_kernel.h"
#include "recurrent/mamba1_kernel.h"
#include "recurrent/scan_kernel.h"
#include "rope/kernel.h"
#include "sampling/kernel.h"
#include "sparse/kernel.h"

namespace backend_plugin::ISA {

template <typename T>
constexpr Kernels kKernels = {
    attend<T>,
    merge_attention<T>,
    attend_encoder<T>,
    score_index<T>,
    rms_norm_row<T>,
    layer_norm_row<T>,
    gated_rms_norm_row<T>,
    combine_rows<T>,
    widen_row<T>,
    narrow_row<T>,
    rotate_head<T>,
    activation_row<T>,
    gated_activation_row<T>,
    multiply_block<T>,
    finish_fused<T>,
    dequantize_float8_row<T>,
    score_experts,
    take_largest,
    activate_expert_row<T>,
    mix_rows<T>,
    convolve<T>,
    scan<T, true>,
    scan<T, true, true>,
    scan_mamba1<T>,
    scan<T, false>,
    kLowRankKernels<T>,
    sizeof(typename Dot<T>::RowElement),
};

extern const KernelTable kTable = {{kKernels<BFloat16>, kKernels<Float16>, kKernels<float>},
                                   kSamplingKernels};

}  // namespace backend_plugin::ISA
