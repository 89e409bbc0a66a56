#include "integer/describe.h"

#include <algorithm>

#include "common/parallel.h"
#include "common/scratch.h"
#include "common/tensor.h"
#include "linear/problem.h"

namespace backend_plugin {
namespace {

struct GroupingTraits {
  int bytes;     // for each output of a group
  int bits = 0;  // of a code, if the grouping belongs to one format
  int block = kBlockInputs;
  int factors = 0;  // for each output of a superblock
};

GroupingTraits traits_of(Grouping grouping) {
  switch (grouping) {
    case Grouping::kNone:
      return {0};
    case Grouping::kInt8Scales:
      return {1};
    case Grouping::kFloat16Scales:
      return {2};
    case Grouping::kFloat16ScalesAndZeros:
      return {3};
    case Grouping::kPowersOfTwo:
      return {1, 4};
    case Grouping::kFloat8Scales:
      return {1, 4, kShortBlockInputs};
    case Grouping::kScalesAndMinimums:
      return {2, 4, kBlockInputs, 2};
    case Grouping::kSuperblockScales:
      return {1, 6, kShortBlockInputs, 1};
  }
  fail("unknown grouping ", static_cast<int>(grouping));
}

void describe_levels(IntegerLayout& layout, const int8_t* levels) {
  int value_bits = 0;
  layout.consecutive = true;
  for (int index = 0; index < kNibbleLevels; ++index) {
    layout.levels[index] = levels[index];
    layout.consecutive &= levels[index] == levels[0] + index;
    value_bits |= levels[index] < 0 ? ~levels[index] : levels[index];
  }
  for (layout.level_bits = 1; value_bits > 0; value_bits >>= 1) ++layout.level_bits;

  if (layout.grouping == Grouping::kScalesAndMinimums) {
    require(layout.consecutive && levels[0] == 0, "with minimums, the levels must be 0 to 15");
  } else if (layout.grouping == Grouping::kPowersOfTwo ||
             layout.grouping == Grouping::kFloat8Scales) {
    require(layout.level_bits <= kFloat4LevelBits, "the levels of 4-bit floats must fit in ",
            kFloat4LevelBits, " bits");
  }
}

}  // namespace

IntegerLayout describe_integers(const WeightFormat& format, int64_t inputs) {
  const GroupingTraits traits = traits_of(format.grouping);
  const int bits = format.tag == FormatTag::kInt4 ? 4 : format.tag == FormatTag::kInt6 ? 6 : 8;
  const int block = traits.block, group_size = format.group_size;
  require(group_size > 0 && group_size % block == 0, "a group must be a multiple of ", block,
          " inputs, not ", group_size);
  require(traits.bits == 0 || (bits == traits.bits && group_size == block), "grouping ",
          static_cast<int>(format.grouping), " needs ", traits.bits, " bits and groups of ", block);
  require(bits != 6 || traits.bits == 6, "6-bit codes need superblock scales");

  IntegerLayout layout{};
  layout.bits = bits;
  layout.grouping = format.grouping;
  layout.block_inputs = block;
  layout.blocks = static_cast<int>(ceil_div(inputs, block));
  layout.group_blocks = group_size / block;
  layout.group_bytes = traits.bytes * kPanelOutputs;
  layout.factors_offset = kScalesBytes + ceil_div(inputs, group_size) * layout.group_bytes;
  const int64_t header =
      layout.factors_offset + ceil_div(inputs, kSuperblockInputs) * traits.factors * kFactorsBytes;
  layout.codes_offset = ceil_div(header, kCacheLineBytes) * kCacheLineBytes;
  layout.panel_bytes =
      layout.codes_offset + int64_t{layout.blocks} * block * kPanelOutputs * bits / 8;
  describe_levels(layout, format.levels);
  return layout;
}

}  // namespace backend_plugin
