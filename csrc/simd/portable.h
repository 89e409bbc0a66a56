// The fallback for any CPU, and the definition of what an instruction set's header provides.
#pragma once

#define SIMD_LANES 4
#include "simd/types.h"

namespace backend_plugin::ISA {

// The shape of attention's register tile. It needs enough independent sums to hide an FMA's
// latency, and must leave registers for the operands.
constexpr int kTileRows = 4;
constexpr int kTileVectors = 2;
// The most sums that a GEMM micro-kernel can keep in registers. The fallback assumes 16 registers.
constexpr int kSumRegisters = 8;

// Returns a * b + c. An instruction set may fuse the two operations or not.
SIMD_INLINE Vec fma(Vec a, Vec b, Vec c) { return a * b + c; }

// If `b` is a NaN, the result must be a NaN.
SIMD_INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }

SIMD_INLINE bool any_greater(Vec a, Vec b) {
  const Ints greater = a > b;
  return (greater[0] | greater[1] | greater[2] | greater[3]) != 0;
}

// Rounds to the nearest whole number. The magnitude must be below 2^22.
SIMD_INLINE Vec round_to_whole(Vec x) { return (x + kRoundingBias) - kRoundingBias; }

// Returns x * 2^whole, for whole numbers from -126 to 127.
SIMD_INLINE Vec times_pow2(Vec x, Vec whole) {
  return x * (Vec)(((Words)(whole + kRoundingBias) + 127) << 23);
}

SIMD_INLINE Words widen(Halves x) { return __builtin_convertvector(x, Words); }

// Every lane of `x` must be below 2^16.
SIMD_INLINE Halves narrow(Words x) { return __builtin_convertvector(x, Halves); }

SIMD_INLINE Vec from_float16(Halves x) {
  const Words bits = widen(x);
  const Words shifted = (bits & 0x7fff) << 13;
  // The exponent biases differ by 127 - 15 = 112. Multiplying by 2^112 corrects that, and also
  // normalises subnormals.
  const Words finite = (Words)((Vec)shifted * 0x1p112f);
  const Words magnitude = (bits & 0x7c00) == 0x7c00 ? shifted | 0x7f800000 : finite;
  return (Vec)(magnitude | (bits & 0x8000) << 16);
}

// Rounds to nearest, with ties to even.
SIMD_INLINE Halves to_float16(Vec x) {
  const Words bits = (Words)x & 0x7fffffff;
  const Vec size = (Vec)bits;
  const Words normal = (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  // Floats next to 0.5 are as far apart as float16 subnormals, so the addition rounds for us.
  const Words subnormal = (Words)(size + 0.5f) - (Words)splat(0.5f);
  Words result = size < 0x1p-14f ? subnormal : normal;
  result = size >= 0x1p16f ? Words{} + 0x7c00 : result;
  result = size != size ? Words{} + 0x7e00 : result;
  return narrow(result | ((Words)x >> 16 & 0x8000));
}

SIMD_INLINE Ints widen_bytes(Bytes x) { return __builtin_convertvector(x, Ints); }
SIMD_INLINE Bytes low_bytes(Words x) { return __builtin_convertvector(x, Bytes); }

// Each byte of `indices`, below 16, picks a byte of `table`, which repeats every 16 bytes.
SIMD_INLINE Words look_up(Words table, Words indices) {
  uint8_t entries[16], bytes[16];
  store_bits(entries, table);
  store_bits(bytes, indices);
  for (uint8_t& byte : bytes) byte = entries[byte];
  return load_bits<Words>(bytes);
}

// Within each 16 bytes, these alternate the bytes of `a` and `b`, taking the first or the second
// eight of each.
SIMD_INLINE Words interleave_first_halves(Words a, Words b) {
  typedef uint8_t Eight __attribute__((vector_size(8)));
  typedef uint16_t Pairs __attribute__((vector_size(16)));
  return (Words)(__builtin_convertvector(load_bits<Eight>(&a), Pairs) |
                 __builtin_convertvector(load_bits<Eight>(&b), Pairs) << 8);
}
SIMD_INLINE Words interleave_second_halves(Words a, Words b) {
  return interleave_first_halves(Words{a[2], a[3]}, Words{b[2], b[3]});
}

// The rest is needed only where the integer kernels are compiled.

// The counterpart of kSumRegisters for a micro-kernel that uses dot_quads.
constexpr int kQuadSums = 8;
// Whether dot_quads reads the weights' bytes as signed. The inputs' bytes are always signed.
constexpr bool kSignedQuads = false;

// Multiplies the four bytes in each lane of `weights` with those of `inputs`, and adds the products
// to that lane of `sum`. No input may be -128.
SIMD_INLINE Ints dot_quads(Words weights, Words inputs, Ints sum) {
  SIMD_UNROLL for (int shift = 0; shift < 32; shift += 8) {
    sum += (Ints)(weights >> shift & 0xff) * ((Ints)(inputs << (24 - shift)) >> 24);
  }
  return sum;
}

// An instruction set may also define SIMD_HAS_NARROW_DOT and dot_narrow_quads(weights, inputs,
// sum), if that is faster than dot_quads on each weights[step] and inputs(step). The weights are
// then unsigned, and so small that the sums of two bytes' products over all steps fit in 16 bits.
//
// One that multiplies matrices of 2 x 2 words defines SIMD_HAS_SQUARES (see squares.h), and one
// with AMX's tiles defines SIMD_HAS_MATRIX_UNIT (see amx.h).

}  // namespace backend_plugin::ISA
