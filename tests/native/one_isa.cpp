// Takes the place of the run-time choice, in a program that has one instruction set.
#include "dispatch/kernels.h"

namespace backend_plugin {
namespace ISA {
extern const KernelTable kTable;
}
namespace INTEGER_ISA {
extern const IntegerTable kIntegerTable;
}

const IntegerKernels& integer_kernels_for(DType dtype) {
  return INTEGER_ISA::kIntegerTable.by_dtype[static_cast<int>(dtype)];
}

const SamplingKernels& sampling_kernels() { return ISA::kTable.sampling; }

const Kernels& kernels_for(DType dtype) { return ISA::kTable.by_dtype[static_cast<int>(dtype)]; }

}  // namespace backend_plugin
