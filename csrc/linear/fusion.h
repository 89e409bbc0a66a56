// Applies an activation, a gate or an addition to a GEMM's results while they are in the L1 cache.
#pragma once

#include "activation/kernel.h"
#include "linear/problem.h"

namespace backend_plugin::ISA {

template <typename T>
[[gnu::flatten]] void finish_fused(const Product& product, const void* results, int first, int size,
                                   int first_row, int end_row) {
  const Activation activation = product.fusion->activation;
  const auto operand = [&](int row, int64_t at, int count) {
    return load(reinterpret_cast<const T*>(product.operand[row]) + at, count);
  };
  const auto for_each = [&](const auto& body) {
    for_each_vector(size, [&](int64_t at, int count) {
      const T* result = static_cast<const T*>(results) + at;
      for (int row = first_row; row < end_row; ++row, result += kPanelOutputs) {
        body(reinterpret_cast<T*>(product.out[row]), load(result, count), row, first + at, count);
      }
    });
  };
  switch (product.fusion->kind) {
    case Fusion::kActivate:
      return for_each([&](T* out, Vec result, int, int64_t at, int count) {
        store(out + at, activate<T>(result, activation), count);
      });
    case Fusion::kGate:
      return for_each([&](T* out, Vec result, int row, int64_t at, int count) {
        store(out + at, activate<T>(operand(row, at, count), activation) * result, count);
      });
    case Fusion::kAdd:
      return for_each([&](T* out, Vec result, int row, int64_t at, int count) {
        store_like_torch(out + at, operand(row, at, count) + result, count);
      });
  }
}

}  // namespace backend_plugin::ISA
