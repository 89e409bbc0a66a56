// The ways in which a panel stores its codes, and how the micro-kernel decodes each.
//
// `read` returns one k-step of one vector of outputs, where each byte is a level plus kBias.
// `lines` points at that vector's part of the block's first line. Unless kLevelBits is 8, those
// bytes are unsigned and have only that many bits.
#pragma once

#include "linear/strip.h"

namespace backend_plugin::ISA {

// A quad is the four bytes that a dot instruction multiplies and adds into each 32-bit lane.
constexpr int kQuadInputs = 4;
constexpr int kLineBytes = kPanelOutputs * kQuadInputs;

#ifdef SIMD_HAS_NARROW_DOT
constexpr bool kHasNarrowDot = true;
#else
constexpr bool kHasNarrowDot = false;
#endif

// What dot_quads needs to have added to a level that may be any signed byte.
constexpr int kWideBias = kSignedQuads ? 0 : 128;

SIMD_INLINE Words read_line(const char* lines, int line) {
  return load_bits<Words>(lines + line * kLineBytes);
}

SIMD_INLINE Words read_nibbles(const char* lines, int step) {
  return read_line(lines, step / 2) >> step % 2 * 4 & 0x0f0f0f0f;
}

struct ByteCodes {
  static constexpr int kBits = 8, kLevelBits = 8, kBias = kWideBias;

  SIMD_INLINE static Words read(const char* lines, int step, Words) {
    return read_line(lines, step) ^ (kSignedQuads ? 0x80808080 : 0);
  }
};

struct SixBitCodes {
  static constexpr int kBits = 6, kLevelBits = 6, kBias = 32;

  SIMD_INLINE static Words read(const char* lines, int step, Words) {
    if (step < 3) return read_line(lines, step) & 0x3f3f3f3f;
    return (read_line(lines, 0) >> 6 & 0x03030303) | (read_line(lines, 1) >> 4 & 0x0c0c0c0c) |
           (read_line(lines, 2) >> 2 & 0x30303030);
  }
};

// The levels are the 16 whole numbers from -kZero, so they need no table.
template <int kZero>
struct ConsecutiveCodes {
  static constexpr int kBits = 4, kLevelBits = 4, kBias = kZero;

  SIMD_INLINE static Words read(const char* lines, int step, Words) {
    return read_nibbles(lines, step);
  }
};

// The codes are indices into a table, whose levels fit in signed integers of kTableBits.
template <int kTableBits>
struct TableCodes {
  static constexpr int kBits = 4, kLevelBits = kHasNarrowDot ? kTableBits : 8;
  static constexpr int kBias = kLevelBits == 8 ? kWideBias : 1 << (kLevelBits - 1);

  SIMD_INLINE static Words read(const char* lines, int step, Words table) {
    return look_up(table, read_nibbles(lines, step));
  }
};

// A row's `offset` is its codes' sum times minus this. Zero points need that sum even without a
// bias.
template <typename Codes>
constexpr int kOffsetFactor = greater(1, Codes::kBias);

// The last argument of `read`.
template <typename Codes>
SIMD_INLINE Words biased_levels(const IntegerLayout& layout) {
  typedef uint8_t Unsigned __attribute__((vector_size(sizeof(Words))));
  return (Words)((Unsigned)byte_table(layout.levels) + uint8_t{Codes::kBias});
}

}  // namespace backend_plugin::ISA
