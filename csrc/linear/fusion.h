// Applies an activation, a gate or an addition to a GEMM's results while they are in the L1 cache.
#pragma once

#include "activation/kernel.h"
#include "linear/problem.h"

namespace backend_plugin::ISA {

template <typename T>
[[gnu::flatten]] void finish_fused(const Product& product, const void* results, int first, int size,
                                   int first_row, int end_row) {
  // Calls body(where to store, the result, where the operand is, the number of lanes).
  const auto for_each = [&](const auto& body) {
    const T* result = static_cast<const T*>(results);
    const char* const* operands = product.operand ? product.operand : product.out;
    for (int row = first_row; row < end_row; ++row, result += kMaxEpilogueOutputs) {
      T* out = reinterpret_cast<T*>(product.out[row]) + first;
      const T* operand = reinterpret_cast<const T*>(operands[row]) + first;
      for_each_vector(size, [&](int64_t at, int count) {
        body(out + at, load(result + at, count), operand + at, count);
      });
    }
  };
  if (product.fusion->kind == Fusion::kAdd) {
    return for_each([](T* out, Vec result, const T* operand, int count) {
      store_like_torch(out, load(operand, count) + result, count);
    });
  }
  // With one loop for each activation, its constants stay in registers.
  with_constant<kActivations>(static_cast<int>(product.fusion->activation) + 1, [&](auto number) {
    constexpr auto kActivation = static_cast<Activation>(decltype(number)::value - 1);
    if (product.fusion->kind == Fusion::kActivate) {
      return for_each([](T* out, Vec result, const T*, int count) {
        store(out, activate<T>(result, kActivation), count);
      });
    }
    for_each([](T* out, Vec result, const T* gate, int count) {
      store(out, activate<T>(load(gate, count), kActivation) * result, count);
    });
  });
}

}  // namespace backend_plugin::ISA
