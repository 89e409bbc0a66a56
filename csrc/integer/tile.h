// The inner loop on integer weights: a group of rounded rows times a strip of panels.
#pragma once

#include "linear/strip.h"
#include "simd/tile.h"

namespace backend_plugin::ISA {

constexpr int kQuadInputs = 4;
constexpr int kStepBytes = kPanelOutputs * kQuadInputs;
constexpr int kScalesBytes = kPanelOutputs * sizeof(float);

template <int kBits, int kRows, int kPanels>
class IntegerTile {
  static constexpr int kVectors = kPanels * kPanelVectors;
  static constexpr int kBlockBytes = kBlockInputs * kPanelOutputs * kBits / 8;
  static constexpr bool kCrowded = 2 * kRows * kVectors > kQuadSums;

 public:
  // Sets sums[row][panel][16], leaving out each output's own scale. `rows` is [block][row].
  [[gnu::noinline, gnu::flatten]] static void multiply(float* __restrict sums,
                                                       const RoundedBlock* rows, const Strip& strip,
                                                       const IntegerLayout& layout,
                                                       const Lookahead& ahead) {
    const Words levels = byte_table(layout.levels) ^ (kSignedQuads ? 0 : 0x80808080);
    const int blocks = layout.blocks;
    const Strip own = strip, next = ahead.strip;
    const int64_t fetch_step = ahead.step;
    int64_t fetched = ahead.offset, wanted = fetched;
    int64_t codes = layout.codes_offset, group = kScalesBytes;
    for_each([&](int row, int vector) { store(sum_at(sums, row, vector), Vec{}); });
    for (int block = 0, left = layout.group_blocks; block < blocks; ++block, codes += kBlockBytes) {
      for (wanted += fetch_step; fetched < wanted; fetched += kCacheLineBytes) {
        SIMD_UNROLL for (int panel = 0; panel < kPanels; ++panel)
            fetch_into_l2(next.panels[panel] + fetched);
      }
      IntegerTile tile(rows + block * kRows);
      tile.add_block(own, codes, levels);
      tile.add_scaled(sums, own, group, layout.grouping);
      if (--left == 0) left = layout.group_blocks, group += layout.group_bytes;
    }
  }

 private:
  SIMD_INLINE explicit IntegerTile(const RoundedBlock* rows) : rows_(rows) {
    for_each([&](int row, int vector) {
      dots_[row][vector] = Ints{} + (kSignedQuads ? 0 : rows_[row].offset);
    });
  }

  template <typename Body>
  SIMD_INLINE static void for_each(const Body& body) {
    Tile<float, kRows, kVectors>::for_each(body);
  }
  SIMD_INLINE static float* sum_at(float* sums, int row, int vector) {
    return sums + (row * kVectors + vector) * kLanes;
  }
  // Of a vector's first output, in an array of the panel's 16.
  template <typename T>
  SIMD_INLINE static const T* lanes_at(const Strip& strip, int vector, int64_t offset) {
    return reinterpret_cast<const T*>(strip.panels[vector / kPanelVectors] + offset) +
           vector % kPanelVectors * kLanes;
  }

  SIMD_INLINE void add_block(const Strip& strip, int64_t codes, Words levels) {
    SIMD_UNROLL for (int step = 0; step < kBlockInputs / kQuadInputs; ++step) {
      Words columns[kVectors];
      SIMD_UNROLL for (int vector = 0; vector < kVectors; ++vector) {
        const int64_t at = codes + step * kBits / 8 * kStepBytes;
        const auto stored = load_bits<Words>(lanes_at<uint32_t>(strip, vector, at));
        if constexpr (kBits == 4) {
          columns[vector] = look_up(levels, stored >> step % 2 * 4 & 0x0f0f0f0f);
        } else {
          columns[vector] = kSignedQuads ? stored ^ 0x80808080 : stored;
        }
      }
      for_each([&](int row, int vector) {
        const auto quad = load_bits<uint32_t>(rows_[row].codes + step * kQuadInputs);
        dots_[row][vector] = dot_quads(columns[vector], Words{} + quad, dots_[row][vector]);
      });
      // Reading 4-bit codes again is cheaper than the registers that the compiler would keep them
      // in.
      if constexpr (kBits == 4 && kCrowded) asm("" : "+r"(codes));
    }
  }

  SIMD_INLINE void add_scaled(float* sums, const Strip& strip, int64_t group, Grouping grouping) {
    const auto add = [&](int row, int vector, Vec dot, Vec scale) {
      // Or the compiler would read every sum before it branches, and run out of registers.
      if constexpr (kCrowded) asm volatile("" : "+r"(sums));
      float* sum = sum_at(sums, row, vector);
      store(sum, fma(dot, scale, load(sum)));
    };
    const auto dot = [&](int row, int vector) {
      return __builtin_convertvector(dots_[row][vector], Vec);
    };
    if (grouping == Grouping::kNone) {
      return for_each([&](int row, int vector) {
        add(row, vector, dot(row, vector), splat(rows_[row].scale));
      });
    }
    SIMD_UNROLL for (int vector = 0; vector < kVectors; ++vector) {
      const Vec scale = grouping == Grouping::kInt8Scales
                            ? load(lanes_at<int8_t>(strip, vector, group))
                            : load(lanes_at<Float16>(strip, vector, group));
      if (grouping == Grouping::kFloat16ScalesAndZeros) {
        const int64_t zeros = group + kPanelOutputs * sizeof(Float16);
        const Vec zero = load(lanes_at<int8_t>(strip, vector, zeros)) * 0x1p-7f;
        SIMD_UNROLL for (int row = 0; row < kRows; ++row) {
          const Vec offset = splat(static_cast<float>(rows_[row].offset));
          add(row, vector, fma(zero, offset, dot(row, vector)), scale * rows_[row].scale);
        }
      } else {
        SIMD_UNROLL for (int row = 0; row < kRows; ++row) {
          add(row, vector, dot(row, vector), scale * rows_[row].scale);
        }
      }
    }
  }

  const RoundedBlock* const rows_;
  Ints dots_[kRows][kVectors];
};

}  // namespace backend_plugin::ISA
