// The GEMM micro-kernel for integer weights: one group of quantized rows times one strip.
#pragma once

#include "integer/variants.h"
#include "simd/tile.h"

namespace backend_plugin::ISA {

// A quad is the four bytes that a dot instruction multiplies and adds into each 32-bit lane.
constexpr int kQuadInputs = 4;
constexpr int kStepBytes = kPanelOutputs * kQuadInputs;

template <typename Variant, int kRows, int kPanels>
class IntegerTile {
  using Block = RoundedBlock<Variant::kInputs>;
  static constexpr int kBits = Variant::kBits;
  static constexpr int kVectors = kPanels * kPanelVectors;
  static constexpr int kBlockBytes = Variant::kInputs * kPanelOutputs * kBits / 8;
  // Whether the integer sums and the float32 totals together need more registers than there are.
  // The totals then stay in memory.
  static constexpr bool kCrowded = 2 * kRows * kVectors > kQuadSums;
  using Sums = Vec[kRows][kVectors];

 public:
  // Sets sums[row][panel][16], without each output's own scale, which the epilogue applies. `rows`
  // is laid out as [block][row].
  [[gnu::noinline, gnu::flatten]] static void multiply(float* __restrict sums, const Block* rows,
                                                       const Strip& strip,
                                                       const IntegerLayout& layout,
                                                       const Lookahead& ahead) {
    const Words levels = byte_table(layout.levels) ^ (kSignedQuads ? 0 : 0x80808080);
    const int blocks = layout.blocks;
    const Strip own = strip, next = ahead.strip;
    const int64_t fetch_step = ahead.step;
    int64_t fetched = ahead.offset, wanted = fetched;
    int64_t codes = layout.codes_offset, group = kScalesBytes;
    Sums totals;
    for_each([&](int row, int vector) { totals[row][vector] = Vec{}; });
    for (int block = 0, left = layout.group_blocks; block < blocks; ++block, codes += kBlockBytes) {
      for (wanted += fetch_step; fetched < wanted; fetched += kCacheLineBytes) {
        SIMD_UNROLL for (int panel = 0; panel < kPanels; ++panel)
            fetch_into_l2(next.panels[panel] + fetched);
      }
      IntegerTile tile(rows + block * kRows);
      tile.add_block(own, codes, levels);
      tile.add_scaled(totals, own, group, layout, block);
      if (--left == 0) left = layout.group_blocks, group += layout.group_bytes;
    }
    for_each([&](int row, int vector) {
      store(sums + (row * kVectors + vector) * kLanes, totals[row][vector]);
    });
  }

 private:
  SIMD_INLINE explicit IntegerTile(const Block* rows) : rows_(rows) {
    for_each([&](int row, int vector) {
      dots_[row][vector] = Ints{} + (kSignedQuads ? 0 : rows_[row].offset);
    });
  }

  template <typename Body>
  SIMD_INLINE static void for_each(const Body& body) {
    Tile<float, kRows, kVectors>::for_each(body);
  }
  // A panel has an array of 16 T, one per output, at `offset`. Returns the part for this vector.
  template <typename T>
  SIMD_INLINE static const T* lanes_at(const Strip& strip, int vector, int64_t offset) {
    return reinterpret_cast<const T*>(strip.panels[vector / kPanelVectors] + offset) +
           vector % kPanelVectors * kLanes;
  }

  SIMD_INLINE void add_block(const Strip& strip, int64_t codes, Words levels) {
    SIMD_UNROLL for (int step = 0; step < Variant::kInputs / kQuadInputs; ++step) {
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
      // The empty asm makes the compiler load each byte again for its second k-step, which is
      // cheaper than holding it in a register.
      if constexpr (kBits == 4 && kCrowded) asm("" : "+r"(codes));
    }
  }

  // Scales the block's integer sums and adds them to the totals. The branches on the grouping only
  // choose operands, because the compiler would spill totals that each branch updated by itself.
  SIMD_INLINE void add_scaled(Sums& totals, const Strip& strip, int64_t group,
                              const IntegerLayout& layout, int block) {
    SIMD_UNROLL for (int vector = 0; vector < kVectors; ++vector) {
      const GroupPlace place{strip.panels[vector / kPanelVectors], group,
                             vector % kPanelVectors * kLanes};
      Vec dots[kRows];
      SIMD_UNROLL for (int row = 0; row < kRows; ++row) {
        dots[row] = __builtin_convertvector(dots_[row][vector], Vec);
      }
      Vec scale = Variant::scale(place, layout, block);
      if constexpr (Variant::kMayHaveZeros) {
        if (layout.grouping == Grouping::kFloat16ScalesAndZeros)
          subtract(dots, Variant::zero(place));
      } else if constexpr (Variant::kHasMinimums) {
        SIMD_UNROLL for (int row = 0; row < kRows; ++row) dots[row] *= scale;
        subtract(dots, Variant::minimum(place, layout, block));
        scale = splat(1);
      }
      SIMD_UNROLL for (int row = 0; row < kRows; ++row) {
        totals[row][vector] = fma(dots[row], scale * rows_[row].scale, totals[row][vector]);
      }
    }
  }

  // Changes the sums as if `amount` were subtracted from every weight of the block. A row's
  // `offset` is -128 times the sum of its codes.
  SIMD_INLINE void subtract(Vec (&dots)[kRows], Vec amount) const {
    const Block* rows = rows_;
    // Without the empty asm, every grouping would keep the offsets in scalar registers.
    asm("" : "+r"(rows));
    SIMD_UNROLL for (int row = 0; row < kRows; ++row) {
      dots[row] = fma(amount * 0x1p-7f, splat(static_cast<float>(rows[row].offset)), dots[row]);
    }
  }

  const Block* const rows_;
  Ints dots_[kRows][kVectors];
};

}  // namespace backend_plugin::ISA
