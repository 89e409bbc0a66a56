// The causal convolution and its SiLU, for one request and a range of channels.
#pragma once

#include "common/scratch.h"
#include "recurrent/problem.h"
#include "simd/math.h"

namespace backend_plugin::ISA {

// `taps` is [vector][width + 1][kLanes], with the bias last. A kWidth of 0 stands for any width.
template <typename T, int kWidth>
[[gnu::noinline, gnu::flatten]] void convolve_token(T* out, const T* const* window,
                                                    const float* taps, int any_width, int size) {
  const int width = kWidth ? kWidth : any_width;
  const T* rows[kMaxConvWidth];
  for (int tap = 0; tap < width; ++tap) rows[tap] = window[tap];
  for_each_vector(size, [&](int64_t at, int count) {
    const float* own = taps + at * (width + 1);
    Vec sum = load(own + width * kLanes);
    for (int tap = 0; tap < width; ++tap) {
      sum = fma(load(rows[tap] + at, count), load(own + tap * kLanes), sum);
    }
    store(out + at, sum * sigmoid(sum), count);
  });
}

template <typename T>
void convolve_channels(const ConvProblem& problem, const RecurrentTask& task, int first, int size) {
  constexpr int kUsualWidth = 4;
  const int width = problem.width, history = width - 1;
  const auto row_of = [&](const RowTensor& tensor, int64_t row) {
    return static_cast<T*>(tensor.data) + row * tensor.row_stride + first;
  };
  const auto state_row = [&](int32_t slot, int row) {
    return row_of(problem.state, row) + slot * problem.slot_stride;
  };
  const size_t tap_floats = (width + 1) * round_up(size, kLanes), row_bytes = size * sizeof(T);
  auto* taps = static_cast<float*>(
      thread_scratch(Scratch::kKernel, tap_floats * sizeof(float) + history * row_bytes));
  for (int tap = 0; tap <= width; ++tap) {
    const T* source = tap < width    ? row_of(problem.weight, tap)
                      : problem.bias ? static_cast<const T*>(problem.bias) + first
                                     : nullptr;
    for_each_vector(size, [&](int64_t at, int count) {
      store(taps + at * (width + 1) + tap * kLanes, source ? load(source + at, count) : Vec{});
    });
  }

  // A copy, because an early token may overwrite the slot that it came from.
  const T* window[kMaxConvWidth];
  for (int row = 0; row < history; ++row) {
    T* earlier = reinterpret_cast<T*>(taps + tap_floats) + row * size;
    if (task.read_slot == kNoSlot) {
      __builtin_memset(earlier, 0, row_bytes);
    } else {
      __builtin_memcpy(earlier, state_row(task.read_slot, row), row_bytes);
    }
    window[row] = earlier;
  }
  const auto convolve =
      width == kUsualWidth ? convolve_token<T, kUsualWidth> : convolve_token<T, 0>;
  for (int64_t token = task.first_token; token < task.end_token; ++token) {
    window[history] = row_of(problem.x, token);
    convolve(row_of(problem.out, token), window, taps, width, size);
    const int32_t slot = task.write_slots[token];
    for (int row = 0; row < history; ++row) {
      window[row] = window[row + 1];
      if (slot != kNoSlot) __builtin_memcpy(state_row(slot, row), window[row], row_bytes);
    }
  }
}

template <typename T>
void convolve(const ConvProblem& problem, const RecurrentTask& task) {
  constexpr int kPassChannels = 1024;  // whose taps stay in the L1 cache
  const int end = lesser(task.end_part * kConvSliceChannels, problem.channels);
  for (int first = task.first_part * kConvSliceChannels; first < end; first += kPassChannels) {
    convolve_channels<T>(problem, task, first, lesser(kPassChannels, end - first));
  }
}

}  // namespace backend_plugin::ISA
