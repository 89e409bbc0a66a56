// Element types, shared by the op layer and the kernels.
#pragma once

#include <cstdint>

namespace backend_plugin {

// The floating types come first, because their values index the kernel tables.
enum class DType { kBFloat16, kFloat16, kFloat32, kInt32, kInt64, kInt8, kOther };
constexpr int kFloatingDTypes = 3;

// These two types only store values. All arithmetic happens in float32 vectors (see simd/vec.h).
struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

}  // namespace backend_plugin
