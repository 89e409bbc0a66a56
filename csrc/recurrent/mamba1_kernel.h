// Mamba1's selective scan, for one request and a run of channel slices. Each lane is one channel,
// so the lanes never meet, and a result does not depend on how the channels are divided.
#pragma once

#include "common/scratch.h"
#include "recurrent/problem.h"
#include "simd/math.h"
#include "simd/tile.h"

namespace backend_plugin::ISA {

template <typename T>
void scan_mamba1(const Mamba1Problem& problem, const RecurrentTask& task) {
  constexpr int kSlice = kMamba1SliceChannels;
  const int size = problem.state_size;
  // A slice's working state and its rates in base 2, each [size][kSlice], and a token's b and c.
  auto* const cells = static_cast<float*>(
      thread_scratch(Scratch::kKernel, 2 * size * (kSlice + 1) * sizeof(float)));
  float *const rates = cells + size * kSlice, *const b = rates + size * kSlice, *const c = b + size;
  const auto of_token = [](const RowTensor& tensor, int64_t token) {
    return static_cast<T*>(tensor.data) + token * tensor.row_stride;
  };

  for (int slice = task.first_part; slice < task.end_part; ++slice) {
    const int first = slice * kSlice, channels = lesser(kSlice, problem.channels - first);
    const auto of_row = [&](const RowTensor& tensor, int row) {
      return static_cast<float*>(tensor.data) + row * tensor.row_stride + first;
    };
    const auto stored = [&](int32_t slot, int row) {
      return of_row(problem.state, row) + slot * problem.slot_stride;
    };
    for (int row = 0; row < size; ++row) {
      for_each_vector(channels, [&](int64_t at, int count) {
        store(rates + row * kSlice + at, load(of_row(problem.rate, row) + at, count) * kLog2E);
        store(cells + row * kSlice + at,
              task.read_slot == kNoSlot ? Vec{} : load(stored(task.read_slot, row) + at, count));
      });
    }
    for (int64_t token = task.first_token; token < task.end_token; ++token) {
      stage_row(b, of_token(problem.b, token), size);
      stage_row(c, of_token(problem.c, token), size);
      for_each_vector(channels, [&](int64_t at, int count) {
        const int64_t channel = first + at;
        const Vec x = load(of_token(problem.x, token) + channel, count);
        const Vec step = softplus(load(of_token(problem.dt, token) + channel, count) +
                                  load(problem.dt_bias + channel, count));
        const Vec input = step * x;
        Vec out = x * load(problem.skip + channel, count);
        for (int row = 0; row < size; ++row) {
          float* place = cells + row * kSlice + at;
          const Vec cell =
              fma(splat(b[row]), input, load(place) * exp2(load(rates + row * kSlice + at) * step));
          store(place, cell);
          out = fma(splat(c[row]), cell, out);
        }
        store(of_token(problem.out, token) + channel, out, count);
      });
      const int32_t slot = task.write_slots[token];
      for (int row = 0; slot != kNoSlot && row < size; ++row) {
        __builtin_memcpy(stored(slot, row), cells + row * kSlice, channels * sizeof(float));
      }
    }
  }
}

}  // namespace backend_plugin::ISA
