// Quantizes one row of a weight, and dequantizes one out of a packed panel.
#pragma once

#include "integer/tile.h"
#include "simd/rounding.h"

namespace backend_plugin::ISA {

// Chooses the 4-bit codes of a block, and its scale.
class NibbleSearch {
 public:
  // `levels` must ascend, and the first must be the farthest from zero.
  SIMD_INLINE explicit NibbleSearch(const int8_t* levels) {
    for (int index = 0; index < kNibbleLevels; ++index) {
      levels_[index] = levels[index];
      indices_[index] = static_cast<float>(index);
      if (index > 0) thresholds_[index] = 0.5f * (levels[index - 1] + levels[index]);
    }
  }

  SIMD_INLINE float reach() const { return -levels_[0]; }
  SIMD_INLINE Vec codes(Vec x) const { return nearest(x, indices_); }

  // Returns the int8 scale with the least squared error among eight candidates. The first puts the
  // block's largest weight exactly on the first level, and four more lie within 9% of it. The
  // negative ones put that weight near the last level, which is smaller (108 against 127) and so
  // needs a larger scale.
  SIMD_INLINE float best_scale(const float* block) const {
    constexpr float kStretches[] = {1.0f, 0.96f, 1.04f, 0.92f, 1.09f, -1.05f, -1.11f, -1.17f};
    const float largest = largest_magnitude(block, kBlockInputs);
    Vec highest = load(block);
    for (int at = kLanes; at < kBlockInputs; at += kLanes) highest = max(highest, load(block + at));
    const float exact = (max_lanes(highest) == largest ? largest : -largest) / levels_[0];
    float best = 1, least_error = __builtin_inff();
    for (const float stretch : kStretches) {
      const float wanted = exact * stretch;
      const float size = lesser(greater(1.0f, __builtin_rintf(__builtin_fabsf(wanted))), 127.0f);
      const float scale = __builtin_copysignf(size, wanted), inverse = 1 / scale;
      Vec errors{};
      SIMD_UNROLL for (int at = 0; at < kBlockInputs; at += kLanes) {
        const Vec weight = load(block + at);
        const Vec error = weight - nearest(weight * inverse, levels_) * scale;
        errors += error * error;
      }
      if (const float error = sum_lanes(errors); error < least_error) {
        best = scale;
        least_error = error;
      }
    }
    return best;
  }

 private:
  // Finds the level that is nearest to x, and returns the entry of `table` at its index.
  SIMD_INLINE Vec nearest(Vec x, const float* table) const {
    Vec entry = splat(table[0]);
    SIMD_UNROLL for (int index = 1; index < kNibbleLevels; ++index) {
      entry = x > thresholds_[index] ? splat(table[index]) : entry;
    }
    return entry;
  }

  float levels_[kNibbleLevels];
  float indices_[kNibbleLevels];
  float thresholds_[kNibbleLevels] = {};  // the midpoint below each level
};

// The counterpart of NibbleSearch for 8 bits, where the smallest scale that fits is good enough.
struct ByteChoice {
  SIMD_INLINE float reach() const { return 127; }
  SIMD_INLINE Vec codes(Vec x) const { return x; }
  SIMD_INLINE float best_scale(const float* block) const {
    const float fitting = __builtin_ceilf(largest_magnitude(block, kBlockInputs) / reach());
    return lesser(greater(1.0f, fitting), 127.0f);
  }
};

// Gives each block an int8 scale, and returns the row's float32 scale. That is chosen so that the
// block with the row's largest weight gets a scale of 127.
template <typename T, typename Choice>
SIMD_INLINE float quantize_blocks(int8_t* codes, int8_t* block_scales, const T* row, int64_t size,
                                  const Choice& choice) {
  const float row_scale = at_least_normal(largest_magnitude(row, size) / (127 * choice.reach()));
  for (int64_t first = 0; first < size; first += kBlockInputs) {
    const int count = static_cast<int>(lesser<int64_t>(kBlockInputs, size - first));
    alignas(kCacheLineBytes) float block[kBlockInputs] = {};
    for_each_vector(count, [&](int64_t at, int lanes) {
      store(block + at, load(row + first + at, lanes) / row_scale);
    });
    const float scale = choice.best_scale(block);
    *block_scales++ = static_cast<int8_t>(scale);
    for_each_vector(count, [&](int64_t at, int lanes) {
      store_bytes(codes + first + at, choice.codes(load(block + at) / scale), lanes);
    });
  }
  return row_scale;
}

template <typename T>
[[gnu::flatten]] float quantize_row(int8_t* codes, int8_t* block_scales, const void* row,
                                    int64_t size, const int8_t* levels) {
  const T* weights = static_cast<const T*>(row);
  if (levels == nullptr) return quantize_blocks(codes, block_scales, weights, size, ByteChoice{});
  return quantize_blocks(codes, block_scales, weights, size, NibbleSearch(levels));
}

template <typename T>
[[gnu::flatten]] float round_head(int8_t* codes, const void* head, int64_t size) {
  return round_to_bytes(codes, static_cast<const T*>(head), size).scale;
}

template <typename T, typename Variant>
SIMD_INLINE void dequantize_blocks(T* out, const char* panel, int output,
                                   const MatrixShape& shape) {
  const IntegerLayout& layout = shape.integers;
  const float row_scale = load_bits<float>(panel + output * sizeof(float));
  const int lane = output % kLanes;
  for (int block = 0; block < layout.blocks; ++block) {
    const int64_t group = kScalesBytes + int64_t{block} / layout.group_blocks * layout.group_bytes;
    const GroupPlace place{panel, group, output - lane};
    const float scale = row_scale * Variant::scale(place, layout, block)[lane];
    float zero = 0, minimum = 0;
    if constexpr (Variant::kMayHaveZeros) {
      if (layout.grouping == Grouping::kFloat16ScalesAndZeros) zero = Variant::zero(place)[lane];
    } else if constexpr (Variant::kHasMinimums) {
      minimum = row_scale * Variant::minimum(place, layout, block)[lane];
    }
    const int first = block * Variant::kInputs;
    int8_t levels[Variant::kInputs];
    for (int index = 0; index < Variant::kInputs; ++index) {
      const int64_t step = (first + index) / kQuadInputs;
      const auto code =
          load_bits<uint8_t>(panel + layout.codes_offset + step * layout.bits / 8 * kStepBytes +
                             output * kQuadInputs + index % kQuadInputs);
      levels[index] = layout.bits == 8 ? static_cast<int8_t>(code - 128)
                                       : layout.levels[code >> step % 2 * 4 & 15];
    }
    for_each_vector(lesser(Variant::kInputs, shape.inputs - first), [&](int64_t at, int count) {
      store(out + first + at, (load(levels + at) - zero) * scale - minimum, count);
    });
  }
}

template <typename T>
[[gnu::flatten]] void dequantize_row(void* out, const char* panel, int output,
                                     const MatrixShape& shape) {
  with_variant(shape.integers, [&](auto variant) {
    dequantize_blocks<T, decltype(variant)>(static_cast<T*>(out), panel, output, shape);
  });
}

}  // namespace backend_plugin::ISA
