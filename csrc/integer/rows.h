// One output's weights: from floats to integers, and back out of a packed panel.
#pragma once

#include "integer/tile.h"
#include "simd/rounding.h"

namespace backend_plugin::ISA {

// Chooses the 4-bit codes of a block, and its scale.
class NibbleSearch {
 public:
  // `levels` ascend, and the first is the farthest from zero.
  SIMD_INLINE explicit NibbleSearch(const int8_t* levels) {
    for (int index = 0; index < kNibbleLevels; ++index) {
      levels_[index] = levels[index];
      indices_[index] = static_cast<float>(index);
      if (index > 0) thresholds_[index] = 0.5f * (levels[index - 1] + levels[index]);
    }
  }

  SIMD_INLINE float reach() const { return -levels_[0]; }
  SIMD_INLINE Vec codes(Vec x) const { return nearest(x, indices_); }

  // Tries scales near the one that puts the block's largest weight on the first level.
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
  // The entry of `table` at the level that is nearest to x.
  SIMD_INLINE Vec nearest(Vec x, const float* table) const {
    Vec entry = splat(table[0]);
    SIMD_UNROLL for (int index = 1; index < kNibbleLevels; ++index) {
      entry = x > thresholds_[index] ? splat(table[index]) : entry;
    }
    return entry;
  }

  float levels_[kNibbleLevels];
  float indices_[kNibbleLevels];
  float thresholds_[kNibbleLevels] = {};  // below each level
};

// The same for 8 bits, where the finest scale that fits is good enough.
struct ByteChoice {
  SIMD_INLINE float reach() const { return 127; }
  SIMD_INLINE Vec codes(Vec x) const { return x; }
  SIMD_INLINE float best_scale(const float* block) const {
    const float fitting = __builtin_ceilf(largest_magnitude(block, kBlockInputs) / reach());
    return lesser(greater(1.0f, fitting), 127.0f);
  }
};

// Gives each block an int8 scale, and returns the row's own.
template <typename T, typename Choice>
SIMD_INLINE float quantize_blocks(int8_t* codes, int8_t* block_scales, const T* row, int64_t size,
                                  const Choice& choice) {
  const float unit = at_least_normal(largest_magnitude(row, size) / (127 * choice.reach()));
  for (int64_t first = 0; first < size; first += kBlockInputs) {
    const int count = static_cast<int>(lesser<int64_t>(kBlockInputs, size - first));
    alignas(kCacheLineBytes) float block[kBlockInputs] = {};
    for_each_vector(count, [&](int64_t at, int lanes) {
      store(block + at, load(row + first + at, lanes) / unit);
    });
    const float scale = choice.best_scale(block);
    *block_scales++ = static_cast<int8_t>(scale);
    for_each_vector(count, [&](int64_t at, int lanes) {
      store_bytes(codes + first + at, choice.codes(load(block + at) / scale), lanes);
    });
  }
  return unit;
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

template <typename T>
[[gnu::flatten]] void dequantize_row(void* out, const char* panel, int output,
                                     const MatrixShape& shape) {
  const IntegerLayout& layout = shape.integers;
  for (int first = 0; first < shape.inputs; first += kBlockInputs) {
    const char* group = panel + kScalesBytes +
                        int64_t{first} / kBlockInputs / layout.group_blocks * layout.group_bytes;
    float scale = load_bits<float>(panel + output * sizeof(float)), zero = 0;
    if (layout.grouping == Grouping::kInt8Scales) {
      scale *= load_bits<int8_t>(group + output);
    } else if (layout.grouping != Grouping::kNone) {
      scale *= load(reinterpret_cast<const Float16*>(group) + output, 1)[0];
    }
    if (layout.grouping == Grouping::kFloat16ScalesAndZeros) {
      zero = load_bits<int8_t>(group + kPanelOutputs * sizeof(Float16) + output);
    }
    int8_t levels[kBlockInputs];
    for (int index = 0; index < kBlockInputs; ++index) {
      const int64_t step = (first + index) / kQuadInputs;
      const auto code =
          load_bits<uint8_t>(panel + layout.codes_offset + step * layout.bits / 8 * kStepBytes +
                             output * kQuadInputs + index % kQuadInputs);
      levels[index] = layout.bits == 8 ? static_cast<int8_t>(code - 128)
                                       : layout.levels[code >> step % 2 * 4 & 15];
    }
    for_each_vector(lesser(kBlockInputs, shape.inputs - first), [&](int64_t at, int count) {
      store(static_cast<T*>(out) + first + at, (load(levels + at) - zero) * scale, count);
    });
  }
}

}  // namespace backend_plugin::ISA
