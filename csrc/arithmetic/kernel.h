// Elementwise arithmetic on rows. It rounds as torch does, so a replay may use it in torch's place.
#pragma once

#include "arithmetic/kind.h"
#include "simd/vec.h"

namespace backend_plugin::ISA {

template <typename T>
[[gnu::flatten]] void combine_rows(void* out, const void* x, const void* y, int64_t size,
                                   Arithmetic kind) {
  const auto apply = [&](const auto& combine) {
    for_each_vector(size, [&](int64_t at, int count) {
      const Vec result = combine(load(static_cast<const T*>(x) + at, count),
                                 load(static_cast<const T*>(y) + at, count));
      store_like_torch(static_cast<T*>(out) + at, result, count);
    });
  };
  switch (kind) {
    case Arithmetic::kFirst:
      return apply([](Vec a, Vec) { return a; });
    case Arithmetic::kSecond:
      return apply([](Vec, Vec b) { return b; });
    case Arithmetic::kAdd:
      return apply([](Vec a, Vec b) { return a + b; });
    case Arithmetic::kSubtract:
      return apply([](Vec a, Vec b) { return a - b; });
    case Arithmetic::kMultiply:
      return apply([](Vec a, Vec b) { return a * b; });
    case Arithmetic::kDivide:
      return apply([](Vec a, Vec b) { return a / b; });
    case Arithmetic::kMaximum:
      return apply([](Vec a, Vec b) { return b != b ? b : max(b, a); });
  }
}

// Converts elements that are `stride` apart to float32. It may write a whole last vector.
template <typename T>
[[gnu::flatten]] void widen_row(float* out, const void* x, int64_t stride, int64_t size) {
  const T* source = static_cast<const T*>(x);
  const Vec repeated = splat(load(source, 1)[0]);
  for_each_vector(size, [&](int64_t at, int count) {
    if (stride <= 1) return store(out + at, stride == 0 ? repeated : load(source + at, count));
    T gathered[kLanes] = {};
    for (int lane = 0; lane < count; ++lane) gathered[lane] = source[(at + lane) * stride];
    store(out + at, load(gathered));
  });
}

// The reverse. It may read a whole last vector.
template <typename T>
[[gnu::flatten]] void narrow_row(void* out, int64_t stride, const float* x, int64_t size) {
  T* target = static_cast<T*>(out);
  for_each_vector(size, [&](int64_t at, int count) {
    if (stride == 1) return store_like_torch(target + at, load(x + at), count);
    T rounded[kLanes];
    store_like_torch(rounded, load(x + at));
    for (int lane = 0; lane < count; ++lane) target[(at + lane) * stride] = rounded[lane];
  });
}

}  // namespace backend_plugin::ISA
