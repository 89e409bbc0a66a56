// Takes the place of the run-time choice, in a program that has one instruction set.
#include "dispatch/kernels.h"

namespace backend_plugin {
namespace ISA {
extern const KernelTable kTable;
}

const Kernels& kernels_for(DType dtype) { return ISA::kTable.by_dtype[static_cast<int>(dtype)]; }

}  // namespace backend_plugin
