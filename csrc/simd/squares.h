// A register tile for Arm's matrix instructions, which do the work of two dot instructions in one.
//
// multiply_squares(weights, inputs, sum) takes two k-steps of two outputs, and the same two k-steps
// of two rows. It adds to the four sums [output][row], with the bits that dot instructions give. A
// kernel may therefore choose between the two by its number of rows.
#pragma once

#include "simd/vec.h"

namespace backend_plugin::ISA {

#ifdef SIMD_HAS_SQUARES
constexpr bool kHasSquares = true;
#else
constexpr bool kHasSquares = false;
template <typename Sum>
Sum multiply_squares(Words weights, Words inputs, Sum sum);
#endif

// Two vectors of four lanes, alternated lane by lane or parted again. Alternating two k-steps of a
// vector of outputs gives its two squares of weights.
template <typename V>
struct Halved {
  V first, second;

  SIMD_INLINE Halved alternated() const {
    return {V{first[0], second[0], first[1], second[1]},
            V{first[2], second[2], first[3], second[3]}};
  }
  SIMD_INLINE Halved parted() const {
    return {V{first[0], first[2], second[0], second[2]},
            V{first[1], first[3], second[1], second[3]}};
  }
};

template <typename Sum, int kPairs, int kVectors>
class SquareTile {
 public:
  // sum_of(row, vector) gives the starting values.
  template <typename Sums>
  SIMD_INLINE explicit SquareTile(const Sums& sum_of) {
    for_each([&](int pair, int vector) {
      sums_[pair][vector] =
          Halved<Sum>{sum_of(2 * pair, vector), sum_of(2 * pair + 1, vector)}.alternated();
    });
  }

  // Runs two k-steps. row_at(row) points at a row's two words, and `weights` at the alternated
  // words of a panel.
  template <typename Rows>
  SIMD_INLINE void step(const Rows& row_at, const char* weights) {
    typedef uint64_t TwoRows __attribute__((vector_size(sizeof(Words))));
    Words inputs[kPairs];
    SIMD_UNROLL for (int pair = 0; pair < kPairs; ++pair) {
      inputs[pair] = (Words)TwoRows{load_bits<uint64_t>(row_at(2 * pair)),
                                    load_bits<uint64_t>(row_at(2 * pair + 1))};
    }
    SIMD_UNROLL for (int vector = 0; vector < kVectors; ++vector) {
      const auto first = load_bits<Words>(weights + vector * sizeof(Words));
      const auto second = load_bits<Words>(weights + (kVectors + vector) * sizeof(Words));
      SIMD_UNROLL for (int pair = 0; pair < kPairs; ++pair) {
        Halved<Sum>& sum = sums_[pair][vector];
        sum = {multiply_squares(first, inputs[pair], sum.first),
               multiply_squares(second, inputs[pair], sum.second)};
      }
      // The barrier keeps the compiler from loading all the weights first, and spilling sums.
      asm volatile("" ::: "memory");
    }
  }

  // Calls take(row, vector, sum).
  template <typename Take>
  SIMD_INLINE void finish(const Take& take) const {
    for_each([&](int pair, int vector) {
      const Halved<Sum> rows = sums_[pair][vector].parted();
      take(2 * pair, vector, rows.first);
      take(2 * pair + 1, vector, rows.second);
    });
  }

 private:
  template <typename Body>
  SIMD_INLINE static void for_each(const Body& body) {
    SIMD_UNROLL for (int pair = 0; pair < kPairs; ++pair) {
      SIMD_UNROLL for (int vector = 0; vector < kVectors; ++vector) body(pair, vector);
    }
  }

  Halved<Sum> sums_[kPairs][kVectors];
};

}  // namespace backend_plugin::ISA
