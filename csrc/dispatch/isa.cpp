#include "dispatch/isa.h"

#include <atomic>
#include <cstring>
#include <iterator>

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

#include "dispatch/kernels.h"

namespace backend_plugin {

// clang-format off
namespace amx { extern const KernelTable kTable; extern const IntegerTable kIntegerTable; }
namespace avx512_bf16 { extern const KernelTable kTable; }
namespace avx512 { extern const KernelTable kTable; }
namespace avx512_vnni { extern const IntegerTable kIntegerTable; }
namespace avx_vnni { extern const IntegerTable kIntegerTable; }
namespace avx2 { extern const KernelTable kTable; extern const IntegerTable kIntegerTable; }
namespace neon_bf16 { extern const KernelTable kTable; extern const IntegerTable kIntegerTable; }
namespace neon_dot { extern const IntegerTable kIntegerTable; }
namespace neon { extern const KernelTable kTable; extern const IntegerTable kIntegerTable; }
namespace portable { extern const KernelTable kTable; extern const IntegerTable kIntegerTable; }
// clang-format on

namespace {

struct Isa {
  const char* name;
  bool (*runs_here)();
  const KernelTable* table;
  const IntegerTable* integer_table;
};

bool always() { return true; }

#if defined(__x86_64__)
// Older compilers have no name for F16C in __builtin_cpu_supports.
bool has_f16c() {
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C) != 0;
}

// Each of these asks for every feature that CMakeLists.txt lets the compiler use in its kernels.
// The builtin also asks whether the operating system saves the wide registers.
bool has_avx2() {
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c();
}
bool has_avx512() {
  return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}
bool has_avx512_vnni() { return has_avx512() && __builtin_cpu_supports("avx512vnni"); }
bool has_avx512_bf16() { return has_avx512_vnni() && __builtin_cpu_supports("avx512bf16"); }

// The builtin's names for these two are newer than the compilers' support for their instructions.
bool has_avx_vnni() {
  unsigned eax, ebx, ecx, edx;
  return has_avx2() && __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax >> 4 & 1) != 0;
}
bool has_amx() {
  constexpr unsigned kBFloat16TilesAndBytes = 1 << 22 | 1 << 24 | 1 << 25;
  unsigned eax, ebx, ecx, edx;
  return has_avx512_bf16() && __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) &&
         (edx & kBFloat16TilesAndBytes) == kBFloat16TilesAndBytes;
}

// Linux kills a process that uses the tiles without asking. The answer holds for all its threads.
bool may_use_amx() {
  constexpr long kRequestPermission = 0x1023, kTileData = 18;
  return has_amx() && syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#elif defined(__aarch64__)
bool has_neon_dot() { return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0; }
bool has_neon_bf16() {
  constexpr unsigned long kByteMatricesAndBFloat16 = 1 << 13 | 1 << 14;
  return has_neon_dot() &&
         (getauxval(AT_HWCAP2) & kByteMatricesAndBFloat16) == kByteMatricesAndBFloat16;
}
#endif

constexpr Isa kIsas[] = {
#if defined(__x86_64__)
    {"amx", may_use_amx, &amx::kTable, &amx::kIntegerTable},
    {"avx512_bf16", has_avx512_bf16, &avx512_bf16::kTable, &avx512_vnni::kIntegerTable},
    {"avx512_vnni", has_avx512_vnni, &avx512::kTable, &avx512_vnni::kIntegerTable},
    {"avx512", has_avx512, &avx512::kTable, &avx2::kIntegerTable},
    {"avx_vnni", has_avx_vnni, &avx2::kTable, &avx_vnni::kIntegerTable},
    {"avx2", has_avx2, &avx2::kTable, &avx2::kIntegerTable},
#elif defined(__aarch64__)
    {"neon_bf16", has_neon_bf16, &neon_bf16::kTable, &neon_bf16::kIntegerTable},
    {"neon_dot", has_neon_dot, &neon::kTable, &neon_dot::kIntegerTable},
    {"neon", always, &neon::kTable, &neon::kIntegerTable},
#endif
    {"portable", always, &portable::kTable, &portable::kIntegerTable},
};

// Returns the instruction set of that name if this CPU runs it, or the best one if `name` is null.
const Isa* find_runnable(const char* name) {
  for (const Isa& isa : kIsas) {
    if ((name == nullptr || std::strcmp(isa.name, name) == 0) && isa.runs_here()) return &isa;
  }
  return nullptr;
}

std::atomic<const Isa*>& selected() {
  static std::atomic<const Isa*> isa{find_runnable(nullptr)};
  return isa;
}

}  // namespace

const Kernels& kernels_for(DType dtype) {
  return selected().load()->table->by_dtype[static_cast<int>(dtype)];
}

const IntegerKernels& integer_kernels_for(DType dtype) {
  return selected().load()->integer_table->by_dtype[static_cast<int>(dtype)];
}

const SamplingKernels& sampling_kernels() { return selected().load()->table->sampling; }

}  // namespace backend_plugin

using namespace backend_plugin;

const char* backend_plugin_isa_name(int index) {
  return index >= 0 && index < static_cast<int>(std::size(kIsas)) ? kIsas[index].name : nullptr;
}

bool backend_plugin_isa_runs_here(const char* name) { return find_runnable(name) != nullptr; }

bool backend_plugin_select_isa(const char* name) {
  const Isa* isa = find_runnable(name);
  if (isa != nullptr) selected() = isa;
  return isa != nullptr;
}

bool backend_plugin_amx_is_denied() {
#if defined(__x86_64__)
  return has_amx() && !may_use_amx();
#else
  return false;
#endif
}

const char* backend_plugin_selected_isa() { return selected().load()->name; }
