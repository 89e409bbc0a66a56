// The micro-kernel for one or two rows times a weight of 8-bit floats.
//
// Decoding costs more than multiplying here, so this kernel runs through many groups in one call.
// It adds the same terms in the same order as multiply_chunk and add_group do.
#pragma once

#include "float8/dot.h"
#include "linear/tile.h"

namespace backend_plugin::ISA {

// One cache line of each panel's codes, as float16. They are decoded at the full width of a vector
// and then converted from memory, because converting half of a register would take a shuffle.
template <int kPanels>
class DecodedLine {
 public:
  static constexpr int kInputs = kCacheLineBytes / kPanelOutputs;

  // Moves `strip` on to the next line.
  SIMD_INLINE void decode(Strip& strip) {
    typedef uint16_t Pairs __attribute__((vector_size(sizeof(Words))));
    typedef int16_t SignedPairs __attribute__((vector_size(sizeof(Words))));
    SIMD_UNROLL for (int panel = 0; panel < kPanels; ++panel) {
      fetch_into_l2(strip.panels[panel] + kStreamLeadBytes);
      SIMD_UNROLL for (int at = 0; at < kCacheLineBytes; at += sizeof(Pairs)) {
        const auto pairs = load_bits<Pairs>(strip.panels[panel] + at);
        store_bits(halves_[panel][0] + at / 2, as_float16((SignedPairs)(pairs << 8)));
        store_bits(halves_[panel][1] + at / 2, as_float16((SignedPairs)pairs));
      }
      strip.panels[panel] += kCacheLineBytes;
    }
  }

  SIMD_INLINE Vec weights(int vector, int input) const {
    return load(halves_[vector / kPanelVectors][input % 2] + input / 2 * kPanelOutputs +
                vector % kPanelVectors * kLanes);
  }

 private:
  alignas(kCacheLineBytes) Float16 halves_[kPanels][2][kCacheLineBytes / 2];
};

// Adds the products of `depth` inputs to sums[row][panel][16], which start from zero if `fresh`.
// `rows` is laid out as [group][row][kChunkInputs], and `strip` points at the first group.
template <typename Stored, int kRows, int kPanels>
[[gnu::noinline, gnu::flatten]] void stream_float8(float* sums, bool fresh,
                                                   const typename Dot<Stored>::RowElement* rows,
                                                   Strip strip, int depth, int group_size) {
  using Line = DecodedLine<kPanels>;
  using Sums = Tile<Stored, kRows, kPanels * kPanelVectors>;
  for (; depth > 0; depth -= group_size, rows += kRows * kChunkInputs<Stored>, fresh = false) {
    const Strip scales = strip;
    SIMD_UNROLL for (int panel = 0; panel < kPanels; ++panel) {
      fetch_into_l2(strip.panels[panel] + kStreamLeadBytes);
      strip.panels[panel] += kScalesBytes;
    }
    Sums tile;
    // Each line is decoded a turn early, so that no load waits for its store.
    Line lines[2];
    lines[0].decode(strip);
    for (int first = 0, turn = 0; first < group_size; first += Line::kInputs, turn ^= 1) {
      if (first + Line::kInputs < group_size) lines[turn ^ 1].decode(strip);
      SIMD_UNROLL for (int input = 0; input < Line::kInputs; input += 2) {
        SIMD_UNROLL for (int part = 0; part < Dot<Stored>::kParts; ++part) {
          Sums::for_each([&](int row, int vector) {
            const auto weights = [&](int at) { return lines[turn].weights(vector, input + at); };
            Vec& sum = tile.sums[row][vector];
            sum = Dot<Stored>::add(rows + row * kChunkInputs<Stored> + first + input + part,
                                   Dot<Stored>::part_of(part, weights), sum);
          });
        }
      }
    }
    Sums::for_each([&](int row, int vector) {
      add_scaled<kPanels>(sums, fresh, row, vector, tile.sums[row][vector], scales);
    });
  }
}

}  // namespace backend_plugin::ISA
