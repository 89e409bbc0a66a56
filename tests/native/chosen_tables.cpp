// Prints the instruction sets of the two kernel tables that dispatch/isa.cpp chooses.
//
// No emulator runs AVX-512, so the CPU is taken to have each of its features but the one that the
// argument names. Every other feature is asked of the real or emulated CPU.

#include <cstdio>
#include <string_view>

static std::string_view missing_feature;

#define __builtin_cpu_supports(name)                                         \
  (std::string_view(name).substr(0, 6) == "avx512" ? missing_feature != name \
                                                   : __builtin_cpu_supports(name))
#include "dispatch/isa.cpp"

#define FOR_EACH_ISA(X) \
  X(portable)           \
  X(avx2)               \
  X(avx_vnni) X(avx512) X(avx512_vnni) X(avx512_bf16) X(amx) X(neon) X(neon_dot) X(neon_bf16)

#define DEFINE_TABLES(isa)                   \
  namespace backend_plugin::isa {            \
  extern const KernelTable kTable{};         \
  extern const IntegerTable kIntegerTable{}; \
  }
FOR_EACH_ISA(DEFINE_TABLES)

int main(int, char** arguments) {
  missing_feature = arguments[1];
#define PRINT_IF_CHOSEN(isa)                                          \
  if (&kernels_for(DType{}) == isa::kTable.by_dtype) std::puts(#isa); \
  if (&integer_kernels_for(DType{}) == isa::kIntegerTable.by_dtype) std::puts(#isa);
  FOR_EACH_ISA(PRINT_IF_CHOSEN)
}
