// Reads the `format` argument of an op, in its tagged form and in the two untagged ones that are
// also part of the public interface.
#include <algorithm>
#include <cstring>

#include "linear/multiply.h"

namespace backend_plugin {
namespace {

// Without a format the weight holds floats, and only the compact ones are stored as int8.
WeightFormat from_dtype(const Tensor& packed) {
  return {packed.dtype == DType::kInt8 ? FormatTag::kCompact : FormatTag::kPlain};
}

// The words describe integers: the bits, the Grouping, the group size and the 16 levels.
WeightFormat from_words(const Tensor& format) {
  require_tensor("format", format, DType::kInt32, {3 + kNibbleLevels});
  const int32_t* words = format.as<int32_t>();
  const int bits = words[0];
  require(bits == 4 || bits == 8, "integer weights must have 4 or 8 bits, not ", bits);
  WeightFormat result{bits == 4 ? FormatTag::kInt4 : FormatTag::kInt8,
                      static_cast<Grouping>(words[1]), words[2]};
  std::copy_n(words + 3, kNibbleLevels, result.levels);
  return result;
}

}  // namespace

WeightFormat read_format(const OptionalTensor& format, const Tensor& packed) {
  if (!format) return from_dtype(packed);
  if (format->dtype == DType::kInt32) return from_words(*format);
  require_tensor("format", *format, DType::kInt8, {sizeof(WeightFormat)});
  WeightFormat result{};
  std::memcpy(&result, format->data, sizeof result);
  return result;
}

}  // namespace backend_plugin
