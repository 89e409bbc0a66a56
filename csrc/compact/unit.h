// Decodes the units of a compact panel, which compact/layout.h describes.
#pragma once

#include "compact/layout.h"
#include "linear/strip.h"

namespace backend_plugin::ISA {

// Each k-step of bfloat16 consumes two of a unit's eight inputs.
constexpr int kUnitSteps = 4;

// A unit whose high bytes have been decoded into registers. Its low bytes are still in memory.
struct Unit {
  const char* lows;
  Words highs[2][kPanelVectors];

  // Returns the vector that Dot<BFloat16> would load from a plain panel at this k-step.
  SIMD_INLINE Words column(int step, int vector) const {
    const auto low = load_bits<Words>(lows + step / 2 * kPlaneBytes + vector * sizeof(Words));
    const Words high = highs[step / 2][vector];
    return step % 2 ? interleave_second_halves(low, high) : interleave_first_halves(low, high);
  }
};

class UnitReader {
 public:
  UnitReader() = default;

  SIMD_INLINE UnitReader(const void* matrix, int panel, int first_unit) {
    const auto* header = static_cast<const CompactHeader*>(matrix);
    const uint64_t* entry =
        reinterpret_cast<const uint64_t*>(header + 1) + panel * header->panel_words;
    wide_ = entry + 1;
    // Every earlier unit takes three planes, and every wide one among them a fourth.
    int64_t planes = 3 * int64_t{first_unit};
    for (int unit = 0; unit < first_unit; unit += kUnitsPerWord) {
      const int later = greater(0, unit + kUnitsPerWord - first_unit);
      planes += __builtin_popcountll(wide_[unit / kUnitsPerWord] << later);
    }
    next_ = static_cast<const char*>(matrix) + entry[0] + planes * kPlaneBytes;
  }

  SIMD_INLINE const char* position() const { return next_; }
  // Returns an address among the index entries of the following panels, for prefetching.
  SIMD_INLINE const char* later_index() const {
    return reinterpret_cast<const char*>(wide_) + 2 * kCacheLineBytes;
  }

  // Decodes the unit at position(), which must be unit `number` of its panel, and moves past it.
  // `common` comes from common_bytes().
  SIMD_INLINE Unit read(unsigned number, Words common) {
    Unit unit{next_, {}};
    const auto plane = [&](int index, int vector) {
      return load_bits<Words>(unit.lows + index * kPlaneBytes + vector * sizeof(Words));
    };
    next_ += 3 * kPlaneBytes;
    if (__builtin_expect(wide_[number / kUnitsPerWord] >> number % kUnitsPerWord & 1, 0)) {
      next_ += kPlaneBytes;
      SIMD_UNROLL for (int vector = 0; vector < kPanelVectors; ++vector) {
        unit.highs[0][vector] = plane(2, vector);
        unit.highs[1][vector] = plane(3, vector);
      }
    } else {
      SIMD_UNROLL for (int vector = 0; vector < kPanelVectors; ++vector) {
        unit.highs[0][vector] = look_up(common, plane(2, vector) & 0x0f0f0f0f);
        unit.highs[1][vector] = look_up(common, plane(2, vector) >> 4 & 0x0f0f0f0f);
      }
    }
    return unit;
  }

 private:
  const uint64_t* wide_;
  const char* next_;
};

SIMD_INLINE Words common_bytes(const void* matrix) {
  return byte_table(static_cast<const CompactHeader*>(matrix)->common);
}

// Rewrites `depth` inputs of a panel in the plain layout.
[[gnu::noinline, gnu::flatten]] inline void expand_chunk(char* target, const void* matrix,
                                                         int panel, int first_input, int depth) {
  const Words common = common_bytes(matrix);
  const int first = first_input / kUnitInputs, end = first + depth / kUnitInputs;
  UnitReader reader(matrix, panel, first);
  for (int number = first; number < end; ++number) {
    const Unit unit = reader.read(number, common);
    SIMD_UNROLL for (int at = 0; at < kUnitSteps * kPanelVectors; ++at, target += sizeof(Words)) {
      store_bits(target, unit.column(at / kPanelVectors, at % kPanelVectors));
    }
  }
}

}  // namespace backend_plugin::ISA
