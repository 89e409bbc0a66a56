// Expands the codes of a strip to one byte each, once for all the row groups of a large block.
#pragma once

#include "amx/tiles.h"
#include "integer/variants.h"
#include "simd/squares.h"

namespace backend_plugin::ISA {

// The same variant, reading what `unpack_strip` has written: [block][panel][k-step][16][4] bytes.
template <typename Variant>
struct Unpacked : Variant {
  struct Codes {
    static constexpr int kBits = 8;
    static constexpr int kLevelBits = Variant::Codes::kLevelBits, kBias = Variant::Codes::kBias;

    SIMD_INLINE static Words read(const char* lines, int step, Words) {
      return read_line(lines, step);
    }
  };
};

template <typename Variant>
constexpr bool kIsUnpacked = false;
template <typename Variant>
constexpr bool kIsUnpacked<Unpacked<Variant>> = true;

template <typename Variant, int kPanels>
[[gnu::noinline, gnu::flatten]] void unpack_strip(char* target, const Strip& strip,
                                                  const IntegerLayout& layout) {
  using Codes = typename Variant::Codes;
  const Words levels = biased_levels<Codes>(layout);
  for (int64_t block = 0; block < layout.blocks; ++block) {
    for (int panel = 0; panel < kPanels; ++panel, target += kBlockBytes<Unpacked<Variant>>) {
      const char* lines = strip.panels[panel] + layout.codes_offset + block * kBlockBytes<Variant>;
      SIMD_UNROLL for (int step = 0; step < Variant::kInputs / kQuadInputs; step += 2) {
        SIMD_UNROLL for (int at = 0; at < kLineBytes; at += sizeof(Words)) {
          Halved<Words> steps{Codes::read(lines + at, step, levels),
                              Codes::read(lines + at, step + 1, levels)};
          if constexpr (kHasSquares) steps = steps.alternated();
          store_bits(target + step * kLineBytes + at, steps.first);
          store_bits(target + (step + 1) * kLineBytes + at, steps.second);
        }
      }
    }
  }
}

}  // namespace backend_plugin::ISA
