// Rotates the first `rotary_size` elements of one head in place.
#pragma once

#include "simd/vec.h"

namespace backend_plugin::ISA {

template <typename T>
[[gnu::flatten]] void rotate_head(void* head_data, const void* cos_sin, int64_t rotary_size,
                                  bool neox_style) {
  const int64_t half = rotary_size / 2;
  T* head = static_cast<T*>(head_data);
  const T *cosines = static_cast<const T*>(cos_sin), *sines = cosines + half;
  const auto rotate = [&](T* first, T* second, int64_t at, int count) {
    const Vec cos = load(cosines + at, count), sin = load(sines + at, count);
    const Vec x = load(first, count), y = load(second, count);
    store(first, fma(x, cos, -(y * sin)), count);
    store(second, fma(y, cos, x * sin), count);
  };
  for_each_vector(half, [&](int64_t at, int count) {
    // NeoX style pairs the two halves of the head; GPT-J style pairs neighbours.
    if (neox_style) return rotate(head + at, head + half + at, at, count);
    T even[kLanes], odd[kLanes];
    T* pairs = head + 2 * at;
    for (int lane = 0; lane < count; ++lane) {
      even[lane] = pairs[2 * lane];
      odd[lane] = pairs[2 * lane + 1];
    }
    rotate(even, odd, at, count);
    for (int lane = 0; lane < count; ++lane) {
      pairs[2 * lane] = even[lane];
      pairs[2 * lane + 1] = odd[lane];
    }
  });
}

}  // namespace backend_plugin::ISA
