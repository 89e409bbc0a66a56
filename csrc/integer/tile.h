// The GEMM micro-kernel for integer weights: one group of quantized rows times one strip.
#pragma once

#include "integer/unpacked.h"
#include "simd/tile.h"

namespace backend_plugin::ISA {

template <typename Variant, int kRows, int kPanels>
class IntegerTile {
  using Block = RoundedBlock<Variant::kInputs>;
  using Codes = typename Variant::Codes;
  static constexpr int kVectors = kPanels * kPanelVectors;
  static constexpr int kSteps = Variant::kInputs / kQuadInputs;
  // Whether the integer sums and the float32 totals together need more registers than there are.
  // The totals then stay in memory.
  static constexpr bool kCrowded = 2 * kRows * kVectors > kQuadSums;
  static constexpr bool kUsesMatrixUnit = kHasMatrixUnit && kIsUnpacked<Variant>;
  using Sums = Vec[kRows][kVectors];

 public:
  // Sets sums[row][panel][16], without each output's own scale, which the epilogue applies. `rows`
  // is laid out as [block][row]. An `Unpacked` variant reads its codes from `unpacked`.
  [[gnu::noinline, gnu::flatten]] static void multiply(float* __restrict sums, const Block* rows,
                                                       const Strip& strip,
                                                       const IntegerLayout& layout,
                                                       const Lookahead& ahead,
                                                       const char* unpacked) {
    const Words levels = biased_levels<Codes>(layout);
    const int blocks = layout.blocks;
    const Strip own = strip, next = ahead.strip;
    const int64_t fetch_step = ahead.step;
    int64_t fetched = ahead.offset, wanted = fetched;
    Strip coded = own;
    int64_t codes = layout.codes_offset, group = kScalesBytes;
    if constexpr (kIsUnpacked<Variant>) {
      codes = 0;
      SIMD_UNROLL for (int panel = 0; panel < kPanels; ++panel) {
        coded.panels[panel] = unpacked + panel * kBlockBytes<Variant>;
      }
    }
    // AMX is slow to store its sums, so it works one block ahead.
    [[maybe_unused]] Ints from_matrix[2][kRows];
    if constexpr (kUsesMatrixUnit) multiply_in_matrix<0>(from_matrix[0], rows, unpacked);
    Sums totals;
    for_each([&](int row, int vector) { totals[row][vector] = Vec{}; });
    for (int block = 0, left = layout.group_blocks; block < blocks; ++block) {
      for (wanted += fetch_step; fetched < wanted; fetched += kCacheLineBytes) {
        SIMD_UNROLL for (int panel = 0; panel < kPanels; ++panel)
            fetch_into_l2(next.panels[panel] + fetched);
      }
      IntegerTile tile(rows + block * kRows);
      constexpr bool kNarrow = kHasNarrowDot && Codes::kLevelBits < 8;
      if constexpr (kUsesMatrixUnit) {
        const char* later = unpacked + codes + kBlockBytes<Variant>;
        if (block + 1 < blocks) {
          block % 2 ? multiply_in_matrix<0>(from_matrix[0], tile.rows_ + kRows, later)
                    : multiply_in_matrix<1>(from_matrix[1], tile.rows_ + kRows, later);
        }
        for_each([&](int row, int) {
          tile.dots_[row][0] = from_matrix[block % 2][row] + without_bias(tile.rows_[row]);
        });
      } else if constexpr (kHasSquares && kIsUnpacked<Variant>) {
        tile.add_squares(unpacked + codes);
      } else if constexpr (!kNarrow) {
        tile.add_steps(coded, codes, levels);
      }
      SIMD_UNROLL for (int vector = 0; vector < kVectors; ++vector) {
        if constexpr (kNarrow) tile.add_runs(lines_at(coded, vector, codes), vector, levels);
        const GroupPlace place{own.panels[vector / kPanelVectors], group,
                               vector % kPanelVectors * kLanes};
        tile.add_scaled(totals, vector, place, layout, block);
      }
      codes += kBlockBytes<Variant> * (kIsUnpacked<Variant> ? kPanels : 1);
      if (--left == 0) left = layout.group_blocks, group += layout.group_bytes;
    }
    for_each([&](int row, int vector) {
      store(sums + (row * kVectors + vector) * kLanes, totals[row][vector]);
    });
  }

 private:
  SIMD_INLINE explicit IntegerTile(const Block* rows) : rows_(rows) {}

  template <typename Body>
  SIMD_INLINE static void for_each(const Body& body) {
    Tile<float, kRows, kVectors>::for_each(body);
  }

  // Returns this vector's part of the line of codes that lies at `offset` in each panel.
  SIMD_INLINE static const char* lines_at(const Strip& strip, int vector, int64_t offset) {
    return strip.panels[vector / kPanelVectors] + offset + vector % kPanelVectors * sizeof(Words);
  }

  // The integer sums start from this, which cancels the bias of the weights' bytes.
  SIMD_INLINE static Ints without_bias(const Block& row) {
    return Ints{} + (Codes::kBias == 0 ? 0 : row.offset);
  }

  SIMD_INLINE static Words quad_of(const Block& row, int step) {
    return Words{} + load_bits<uint32_t>(row.codes + step * kQuadInputs);
  }

  // Computes the block's integer sums, one k-step at a time.
  SIMD_INLINE void add_steps(const Strip& strip, int64_t codes, Words levels) {
    for_each([&](int row, int vector) { dots_[row][vector] = without_bias(rows_[row]); });
    SIMD_UNROLL for (int step = 0; step < kSteps; ++step) {
      Words columns[kVectors];
      SIMD_UNROLL for (int vector = 0; vector < kVectors; ++vector) {
        columns[vector] = Codes::read(lines_at(strip, vector, codes), step, levels);
      }
      for_each([&](int row, int vector) {
        dots_[row][vector] =
            dot_quads(columns[vector], quad_of(rows_[row], step), dots_[row][vector]);
      });
      // The empty asm makes the compiler load each byte again for its second k-step, which is
      // cheaper than holding it in a register.
      if constexpr (Codes::kBits < 8 && kCrowded) asm("" : "+r"(codes));
    }
  }

  // The same, two k-steps at a time.
  SIMD_INLINE void add_squares(const char* lines) {
    SquareTile<Ints, kRows / 2, kVectors> squares(
        [&](int row, int) { return without_bias(rows_[row]); });
    SIMD_UNROLL for (int step = 0; step < kSteps; step += 2) {
      squares.step([&](int row) { return rows_[row].codes + step * kQuadInputs; },
                   lines + step * kLineBytes);
    }
    squares.finish([&](int row, int vector, Ints sum) { dots_[row][vector] = sum; });
  }

  // The same in one instruction, but without cancelling the bias. The two turns use other tiles.
  template <int kTurn>
  SIMD_INLINE static void multiply_in_matrix(Ints* dots, const Block* rows, const char* lines) {
    Matrix<kTurn>::zero();
    Matrix<4 + kTurn>::load(rows->codes, sizeof(Block));
    Matrix<6 + kTurn>::load(lines, kLineBytes);
    Matrix<kTurn>::add_bytes(Matrix<4 + kTurn>{}, Matrix<6 + kTurn>{});
    Matrix<kTurn>::store(dots, sizeof(Ints));
  }

  // The same for one vector of narrow levels. A run is as many k-steps as can be added in 16 bits,
  // where each contributes two products below 2^kLevelBits * 2^7.
  SIMD_INLINE void add_runs([[maybe_unused]] const char* lines, [[maybe_unused]] int vector,
                            [[maybe_unused]] Words levels) {
#ifdef SIMD_HAS_NARROW_DOT
    constexpr int kRun = lesser(kSteps, greater(1, 128 >> Codes::kLevelBits));
    // The empty asm makes the compiler load the rows again for each vector, and not spill them.
    const Block* rows = rows_;
    if constexpr (kRows > 1) asm volatile("" : "+r"(rows));
    SIMD_UNROLL for (int row = 0; row < kRows; ++row) dots_[row][vector] = without_bias(rows[row]);
    SIMD_UNROLL for (int first = 0; first < kSteps; first += kRun) {
      Words columns[kRun];
      SIMD_UNROLL for (int step = 0; step < kRun; ++step) {
        columns[step] = Codes::read(lines, first + step, levels);
      }
      SIMD_UNROLL for (int row = 0; row < kRows; ++row) {
        const auto quad = [&](int step) { return quad_of(rows[row], first + step); };
        dots_[row][vector] = dot_narrow_quads(columns, quad, dots_[row][vector]);
      }
    }
#endif
  }

  // Scales one vector's integer sums and adds them to the totals. The branches on the grouping only
  // choose operands, because the compiler would spill totals that each branch updated by itself.
  SIMD_INLINE void add_scaled(Sums& totals, int vector, GroupPlace place,
                              const IntegerLayout& layout, int block) {
    Vec dots[kRows];
    SIMD_UNROLL for (int row = 0; row < kRows; ++row) {
      dots[row] = __builtin_convertvector(dots_[row][vector], Vec);
    }
    Vec scale = Variant::scale(place, layout, block);
    if constexpr (Variant::kMayHaveZeros) {
      if (layout.grouping == Grouping::kFloat16ScalesAndZeros) subtract(dots, Variant::zero(place));
    } else if constexpr (Variant::kHasMinimums) {
      SIMD_UNROLL for (int row = 0; row < kRows; ++row) dots[row] *= scale;
      subtract(dots, Variant::minimum(place, layout, block));
      scale = splat(1);
    }
    SIMD_UNROLL for (int row = 0; row < kRows; ++row) {
      totals[row][vector] = fma(dots[row], scale * rows_[row].scale, totals[row][vector]);
    }
  }

  // Changes the sums as if `amount` were subtracted from every weight of the block.
  SIMD_INLINE void subtract(Vec (&dots)[kRows], Vec amount) const {
    const Block* rows = rows_;
    // Without the empty asm, every grouping would keep the offsets in scalar registers.
    asm("" : "+r"(rows));
    SIMD_UNROLL for (int row = 0; row < kRows; ++row) {
      dots[row] = fma(amount * (1.0f / kOffsetFactor<Codes>),
                      __builtin_convertvector(Ints{} + rows[row].offset, Vec), dots[row]);
    }
  }

  const Block* const rows_;
  Ints dots_[kRows][kVectors];
};

}  // namespace backend_plugin::ISA
