// The variants of the integer micro-kernel, and how each reads the scales of a group.
#pragma once

#include "integer/codes.h"
#include "simd/float8.h"

namespace backend_plugin::ISA {

// Locates the scales of one vector of outputs. `group` is the offset of a group's scales in the
// panel, and `lane` is the vector's first output.
struct GroupPlace {
  const char* panel;
  int64_t group;
  int lane;

  template <typename T>
  SIMD_INLINE const T* at(int64_t offset) const {
    return reinterpret_cast<const T*>(panel + offset) + lane;
  }
};

// The first four groupings share a variant, which tells them apart as it runs.
template <typename StoredCodes>
struct CommonVariant {
  using Codes = StoredCodes;
  static constexpr int kInputs = kBlockInputs;
  static constexpr bool kMayHaveZeros = true, kHasMinimums = false;

  SIMD_INLINE static Vec scale(GroupPlace place, const IntegerLayout& layout, int) {
    if (layout.grouping == Grouping::kInt8Scales) return load(place.at<int8_t>(place.group));
    return layout.grouping == Grouping::kNone ? splat(1) : load(place.at<Float16>(place.group));
  }
  SIMD_INLINE static Vec zero(GroupPlace place) {
    return load(place.at<int8_t>(place.group + kPanelOutputs * sizeof(Float16)));
  }
};

struct Float4Variant {
  using Codes = TableCodes<kFloat4LevelBits>;
  static constexpr int kInputs = kBlockInputs;
  static constexpr bool kMayHaveZeros = false, kHasMinimums = false;

 protected:
  SIMD_INLINE static Words scale_bytes(GroupPlace place) {
    return (Words)widen_bytes(load_bits<Bytes>(place.at<int8_t>(place.group)));
  }
};

struct PowersOfTwoVariant : Float4Variant {
  // The byte is a float32's exponent field. A byte of 0 thus gives 0, and not the subnormal 2^-127.
  SIMD_INLINE static Vec scale(GroupPlace place, const IntegerLayout&, int) {
    return (Vec)(scale_bytes(place) << 23 & 0x7f800000);
  }
};

struct Float8ScalesVariant : Float4Variant {
  static constexpr int kInputs = kShortBlockInputs;

  SIMD_INLINE static Vec scale(GroupPlace place, const IntegerLayout&, int) {
    return from_high_float8(narrow(scale_bytes(place) << 8 & 0xff00));
  }
};

struct MinimumsVariant {
  using Codes = ConsecutiveCodes<0>;
  static constexpr int kInputs = kBlockInputs;
  static constexpr bool kMayHaveZeros = false, kHasMinimums = true;

  SIMD_INLINE static Vec scale(GroupPlace place, const IntegerLayout& layout, int block) {
    return product(place, layout, block, 0);
  }
  SIMD_INLINE static Vec minimum(GroupPlace place, const IntegerLayout& layout, int block) {
    return product(place, layout, block, kPanelOutputs);
  }

 private:
  SIMD_INLINE static Vec product(GroupPlace place, const IntegerLayout& layout, unsigned block,
                                 int skipped) {
    const int64_t factors =
        layout.factors_offset + block / (kSuperblockInputs / kInputs) * 2 * kFactorsBytes;
    return load(place.at<Float16>(factors) + skipped) *
           load(place.at<int8_t>(place.group) + skipped);
  }
};

struct SixBitVariant {
  using Codes = SixBitCodes;
  static constexpr int kInputs = kShortBlockInputs;
  static constexpr bool kMayHaveZeros = false, kHasMinimums = false;

  SIMD_INLINE static Vec scale(GroupPlace place, const IntegerLayout& layout, unsigned block) {
    const int64_t factors =
        layout.factors_offset + block / (kSuperblockInputs / kInputs) * kFactorsBytes;
    return load(place.at<Float16>(factors)) * load(place.at<int8_t>(place.group));
  }
};

template <typename Variant>
constexpr int kBlockBytes = Variant::kInputs * kPanelOutputs * Variant::Codes::kBits / 8;

// Calls body(variant) with the variant that reads `layout`.
template <typename Body>
SIMD_INLINE void with_variant(const IntegerLayout& layout, const Body& body) {
  switch (layout.grouping) {
    case Grouping::kPowersOfTwo:
      return body(PowersOfTwoVariant{});
    case Grouping::kFloat8Scales:
      return body(Float8ScalesVariant{});
    case Grouping::kScalesAndMinimums:
      return body(MinimumsVariant{});
    case Grouping::kSuperblockScales:
      return body(SixBitVariant{});
    default:
      break;
  }
  if (layout.bits == 8) return body(CommonVariant<ByteCodes>{});
  if constexpr (kHasNarrowDot) {
    if (layout.consecutive && layout.levels[0] == -8) {
      return body(CommonVariant<ConsecutiveCodes<8>>{});
    }
    if (layout.level_bits <= 6) return body(CommonVariant<TableCodes<6>>{});
  }
  body(CommonVariant<TableCodes<8>>{});
}

}  // namespace backend_plugin::ISA
