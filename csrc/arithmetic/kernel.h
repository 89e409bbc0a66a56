// Elementwise arithmetic on rows. It rounds as torch does, so a replay may use it in torch's place.
#pragma once

#include "simd/vec.h"

namespace backend_plugin::ISA {

template <typename T>
[[gnu::flatten]] void add_rows(void* out, const void* x, const void* y, int64_t size) {
  for_each_vector(size, [&](int64_t at, int count) {
    const Vec sum =
        load(static_cast<const T*>(x) + at, count) + load(static_cast<const T*>(y) + at, count);
    store_like_torch(static_cast<T*>(out) + at, sum, count);
  });
}

}  // namespace backend_plugin::ISA
