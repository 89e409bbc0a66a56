// Quantizes one row of a weight to 8 or 4 bits. Each block gets an int8 scale.
#pragma once

#include "integer/codes.h"
#include "simd/rounding.h"

namespace backend_plugin::ISA {

// The blocks whose scales are chosen together, one in each lane.
using Blocks = float[kLanes][kBlockInputs];

// Chooses the scales of 4-bit blocks, and then their codes.
//
// Each block is rounded to 8 bits, so that its largest weight is -127. A candidate is one way to
// map those bytes to levels, and is the same for every block. The best scale for a candidate's
// levels, and its squared error, follow from two dot products.
class NibbleSearch {
 public:
  // `levels` must ascend, and the first must be the farthest from zero.
  SIMD_INLINE explicit NibbleSearch(const int8_t* levels) : reach_(-levels[0]) {
    int8_t sizes[kNibbleLevels];
    for (int index = 0; index < kNibbleLevels; ++index) {
      sizes[index] = static_cast<int8_t>(lesser(__builtin_abs(levels[index]), 127));
      midpoints_[index] = index > 0 ? 0.5f * (levels[index - 1] + levels[index]) : 0;
    }
    sizes_ = byte_table(sizes);
    for (int candidate = 0; candidate < kCandidates; ++candidate) {
      const float stretch = kStretches[candidate];
      const float bytes_per_level =
          127 * __builtin_fabsf(stretch) / (stretch > 0 ? reach_ : levels[kNibbleLevels - 1]);
      int8_t bounds[kNibbleLevels];
      for (int index = 0; index < kNibbleLevels; ++index) {
        const float bound = __builtin_floorf(midpoints_[index] * bytes_per_level);
        bounds[index] = static_cast<int8_t>(lesser(greater(-128.0f, bound), 127.0f));
      }
      bounds_[candidate] = byte_table(bounds);
    }
  }

  SIMD_INLINE float reach() const { return reach_; }

  SIMD_INLINE Vec codes(Vec x) const {
    Ints index{};
    SIMD_UNROLL for (int level = 1; level < kNibbleLevels; ++level) index -= x > midpoints_[level];
    return __builtin_convertvector(index, Vec);
  }

  SIMD_INLINE Vec scales(const Blocks& blocks) const {
    Words quads[kQuads];
    const Vec units = round_blocks(quads, blocks);
    Vec best = splat(1), least_error = splat(__builtin_inff());
    for (int candidate = 0; candidate < kCandidates; ++candidate) {
      const bool flipped = kStretches[candidate] < 0;
      Ints products{}, squares{};
      SIMD_UNROLL for (const Words quad : quads) {
        const auto bytes = (SignedBytes)quad;
        const Words sizes = look_up(sizes_, nearest(flipped ? -bytes : bytes, bounds_[candidate]));
        // A weight and its level have the same sign, or else they are too small to matter.
        products = dot_quads(sizes, (Words)(bytes < 0 ? -bytes : bytes), products);
        squares = dot_quads(sizes, sizes, squares);
      }
      const Vec product = __builtin_convertvector(products, Vec) * magnitude(units);
      const Vec square = __builtin_convertvector(squares, Vec);
      const Vec size = as_scale(product / square);
      // This leaves out the sum of the squared weights, which all candidates share.
      const Vec error = size * (size * square - 2 * product);
      best = error < least_error ? ((flipped ? -units : units) < 0 ? -size : size) : best;
      least_error = error < least_error ? error : least_error;
    }
    return best;
  }

 private:
  typedef int8_t SignedBytes __attribute__((vector_size(sizeof(Words))));
  static constexpr int kQuads = kBlockInputs / kQuadInputs;
  // With a stretch of 1 the largest weight lies on the first level, and with -1 on the last. These
  // were fitted to normal and to heavy-tailed weights. Four more would lower the error by 0.25%.
  static constexpr float kStretches[] = {0.94f, 0.99f, 1.04f, 1.22f, -0.96f, -1.02f};
  static constexpr int kCandidates = sizeof kStretches / sizeof *kStretches;

  SIMD_INLINE static Vec magnitude(Vec x) { return x < 0 ? -x : x; }

  // Rounds to a whole number from 1 to 127. A NaN gives 1.
  SIMD_INLINE static Vec as_scale(Vec x) {
    return round_to_whole(x > 1 ? (x < 127 ? x : splat(127)) : splat(1));
  }

  // Fills quads[k-step], with a block in each lane. Returns what a byte of 1 stands for in each.
  SIMD_INLINE static Vec round_blocks(Words (&quads)[kQuads], const Blocks& blocks) {
    uint32_t transposed[kQuads][kLanes];
    float units[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) {
      const float* block = blocks[lane];
      const float largest = largest_magnitude(block, kBlockInputs);
      Vec highest = load(block);
      for (int at = kLanes; at < kBlockInputs; at += kLanes)
        highest = max(highest, load(block + at));
      const float size = at_least_normal(largest / 127);
      units[lane] = max_lanes(highest) == largest ? -size : size;
      int8_t bytes[kBlockInputs];
      SIMD_UNROLL for (int at = 0; at < kBlockInputs; at += kLanes) {
        store_bytes(bytes + at, load(block + at) / units[lane], kLanes);
      }
      SIMD_UNROLL for (int quad = 0; quad < kQuads; ++quad) {
        transposed[quad][lane] = load_bits<uint32_t>(bytes + quad * kQuadInputs);
      }
    }
    __builtin_memcpy(quads, transposed, sizeof transposed);
    return load(units);
  }

  // A binary search, for each byte, of the last level whose lower bound it exceeds.
  SIMD_INLINE static Words nearest(SignedBytes x, Words bounds) {
    Words index{};
    SIMD_UNROLL for (uint32_t bit = 0x08080808; bit >= 0x01010101; bit >>= 1) {
      index |= (Words)(x > (SignedBytes)look_up(bounds, index | bit)) & bit;
    }
    return index;
  }

  const float reach_;
  float midpoints_[kNibbleLevels];  // between each level and the one below it
  Words sizes_;                     // the levels' magnitudes
  Words bounds_[kCandidates];       // the midpoints, in the units of a block's bytes
};

// The counterpart of NibbleSearch for 8 bits, where the smallest scale that fits is good enough.
struct ByteChoice {
  SIMD_INLINE float reach() const { return 127; }
  SIMD_INLINE Vec codes(Vec x) const { return x; }
  SIMD_INLINE Vec scales(const Blocks& blocks) const {
    float found[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) {
      const float fitting =
          __builtin_ceilf(largest_magnitude(blocks[lane], kBlockInputs) / reach());
      found[lane] = lesser(greater(1.0f, fitting), 127.0f);
    }
    return load(found);
  }
};

// Returns the row's float32 scale. That is chosen so that the block with the row's largest weight
// needs a scale of 127.
template <typename T, typename Choice>
SIMD_INLINE float quantize_blocks(int8_t* codes, int8_t* block_scales, const T* row, int64_t size,
                                  const Choice& choice) {
  constexpr int kInputsAtOnce = kLanes * kBlockInputs;
  const float row_scale = at_least_normal(largest_magnitude(row, size) / (127 * choice.reach()));
  for (int64_t first = 0; first < size; first += kInputsAtOnce) {
    const int count = static_cast<int>(lesser<int64_t>(kInputsAtOnce, size - first));
    alignas(kCacheLineBytes) Blocks blocks = {};
    const auto place = [&](int64_t at) { return blocks[at / kBlockInputs] + at % kBlockInputs; };
    for_each_vector(count, [&](int64_t at, int lanes) {
      store(place(at), load(row + first + at, lanes) / row_scale);
    });
    float scales[kLanes];
    store(scales, choice.scales(blocks));
    store_bytes(block_scales + first / kBlockInputs, load(scales), ceil_div(count, kBlockInputs));
    for_each_vector(count, [&](int64_t at, int lanes) {
      const Vec scaled = load(place(at)) / scales[at / kBlockInputs];
      store_bytes(codes + first + at, choice.codes(scaled), lanes);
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
  return round_to_bytes(codes, static_cast<const T*>(head), size);
}

}  // namespace backend_plugin::ISA
