// The causal convolution and its SiLU, for one request and a range of channels.
#pragma once

#include "common/scratch.h"
#include "recurrent/problem.h"
#include "simd/math.h"

namespace backend_plugin::ISA {

// The kernel takes this many channels through all tokens at a time. At width 4 in bfloat16, their
// taps, inputs and sums take 20 KiB, which stays in the L1 cache.
constexpr int kConvPassChannels = 1024;

template <typename T>
struct ConvRows {
  const T* window[kMaxConvWidth];  // oldest first
  const T* taps[kMaxConvWidth];
  const T* bias;  // or null
};

// Computes one token's output, and prefetches `next`, the following token's input. If kWidth is 0,
// the width is `any_width` instead of a constant.
template <typename T, int kWidth>
[[gnu::noinline, gnu::flatten]] void convolve_token(T* out, const ConvRows<T>& rows, int any_width,
                                                    int size, const T* next) {
  const int width = kWidth ? kWidth : any_width;
  // The convolution and the SiLU have separate loops. In a single loop the dependency chain is so
  // long that the CPU cannot overlap one iteration with the next.
  alignas(kCacheLineBytes) float sums[kConvPassChannels];
  for_each_vector(size, [&](int64_t at, int count) {
    Vec sum = rows.bias ? load(rows.bias + at, count) : Vec{};
    for (int tap = 0; tap < width; ++tap) {
      sum = fma(load(rows.window[tap] + at, count), load(rows.taps[tap] + at, count), sum);
    }
    store(sums + at, sum);
  });
  for (int at = 0; at < size; at += kLanes) {
    fetch_into_l1(next + at);
    fetch_into_l1(out + at);
    const Vec sum = load(sums + at);
    store(sums + at, sum * sigmoid(sum));
  }
  for_each_vector(size, [&](int64_t at, int count) { store(out + at, load(sums + at), count); });
}

template <typename T>
void convolve_channels(const ConvProblem& problem, const RecurrentTask& task, int first, int size) {
  constexpr int kUsualWidth = 4;
  const int width = problem.width, history = width - 1;
  const size_t row_bytes = size * sizeof(T);
  const auto row_of = [&](const RowTensor& tensor, int64_t row) {
    return static_cast<T*>(tensor.data) + row * tensor.row_stride + first;
  };
  const auto state_row = [&](int32_t slot, int row) {
    return row_of(problem.state, row) + slot * problem.slot_stride;
  };
  ConvRows<T> rows;
  rows.bias = problem.bias ? static_cast<const T*>(problem.bias) + first : nullptr;
  for (int tap = 0; tap < width; ++tap) rows.taps[tap] = row_of(problem.weight, tap);
  // Only the first share touches the states. It takes enough tokens that no other one needs them.
  const int64_t tokens = task.end_token - task.first_token;
  const auto start_of = [&](int share) {
    const int64_t fewest = share > 0 ? lesser<int64_t>(history, tokens) : 0;
    return task.first_token + greater(fewest, tokens * share / task.shares);
  };
  const int64_t begin = start_of(task.share), end = start_of(task.share + 1);
  if (begin == end && task.share > 0) return;
  // The state is copied, because an early token may overwrite the slot that it came from.
  T* earlier = static_cast<T*>(thread_scratch(Scratch::kKernel, history * row_bytes));
  for (int row = 0; row < history; ++row, earlier += size) {
    if (task.share > 0) {
      __builtin_memcpy(earlier, row_of(problem.x, begin - history + row), row_bytes);
    } else if (task.read_slot == kNoSlot) {
      __builtin_memset(earlier, 0, row_bytes);
    } else {
      __builtin_memcpy(earlier, state_row(task.read_slot, row), row_bytes);
    }
    rows.window[row] = earlier;
  }
  const auto convolve =
      width == kUsualWidth ? convolve_token<T, kUsualWidth> : convolve_token<T, 0>;
  for (int64_t token = begin; token < (task.share > 0 ? end : task.end_token); ++token) {
    rows.window[history] = row_of(problem.x, token);
    if (token < end) {
      convolve(row_of(problem.out, token), rows, width, size,
               row_of(problem.x, lesser(token + 1, end - 1)));
    }
    const int32_t slot = task.share > 0 ? kNoSlot : task.write_slots[token];
    for (int row = 0; row < history; ++row) {
      rows.window[row] = rows.window[row + 1];
      if (slot != kNoSlot) __builtin_memcpy(state_row(slot, row), rows.window[row], row_bytes);
    }
  }
}

template <typename T>
void convolve(const ConvProblem& problem, const RecurrentTask& task) {
  const int end = lesser(task.end_part * kConvSliceChannels, problem.channels);
  for (int first = task.first_part * kConvSliceChannels; first < end; first += kConvPassChannels) {
    convolve_channels<T>(problem, task, first, lesser(kConvPassChannels, end - first));
  }
}

}  // namespace backend_plugin::ISA
