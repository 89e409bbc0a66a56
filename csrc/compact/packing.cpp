// Packs a compact matrix in two calls, because its size depends on its values. survey_weight
// computes the header and the index, the caller allocates, and compact_weight writes the panels.
#include "compact/packing.h"

#include <array>
#include <cstring>
#include <numeric>

#include "common/parallel.h"
#include "compact/layout.h"
#include "linear/problem.h"
#include "ops.h"

namespace backend_plugin {
namespace {

constexpr int kHeaderWords = sizeof(CompactHeader) / sizeof(int64_t);
// The common high bytes are chosen from this many evenly spaced rows. A poor sample can only make
// more units wide, and never loses a value.
constexpr int kSampledRows = 64;
// Marks a high byte that has no index. No index has this bit, so it survives an OR of several.
constexpr uint8_t kRare = kCommonBytes;

int64_t panel_words(int64_t inputs) { return 1 + ceil_div(inputs / kUnitInputs, kUnitsPerWord); }

int64_t index_end(int64_t outputs, int64_t inputs) {
  return kHeaderWords + ceil_div(outputs, kPanelOutputs) * panel_words(inputs);
}

// Returns a panel's entry in the index of the matrix that starts at `header`.
template <typename Word, typename Header>
Word* entry_of(Header* header, int64_t panel) {
  return reinterpret_cast<Word*>(header + 1) + panel * header->panel_words;
}

bool is_wide(const uint64_t* entry, int64_t unit) {
  return entry[1 + unit / kUnitsPerWord] >> unit % kUnitsPerWord & 1;
}

// Returns the position of a weight's byte within its plane, in the order of compact/layout.h.
constexpr int place_of(int output, int input) {
  return output / 4 * 16 + input % 4 / 2 * 8 + output % 4 * 2 + input % 2;
}

std::array<uint8_t, 256> indices_of(const CompactHeader& header) {
  std::array<uint8_t, 256> indices;
  indices.fill(kRare);
  for (uint8_t index = 0; index < kCommonBytes; ++index) indices[header.common[index]] = index;
  return indices;
}

struct Source {
  const Tensor& weight;
  int64_t matrices, outputs, inputs, panels;

  explicit Source(const Tensor& tensor) : weight(tensor) {
    require_tensor("weight", weight, DType::kBFloat16, {kAnySize, kAnySize, kAnySize});
    matrices = weight.sizes[0], outputs = weight.sizes[1], inputs = weight.sizes[2];
    panels = ceil_div(outputs, kPanelOutputs);
    require(outputs > 0 && inputs > 0 && inputs % kUnitInputs == 0,
            "weight must have outputs, and a multiple of ", kUnitInputs, " inputs, not ", weight);
  }

  // The last panel is padded with copies of the last row, since zeros could make its units wide.
  const uint16_t* row(int64_t matrix, int64_t output) const {
    return weight.as<uint16_t>() + matrix * weight.strides[0] +
           std::min(output, outputs - 1) * weight.strides[1];
  }
};

void choose_common_bytes(CompactHeader& header, const Source& source, int64_t matrix) {
  std::array<int64_t, 256> counts{};
  for (int64_t output = 0; output < source.outputs;
       output += ceil_div(source.outputs, kSampledRows)) {
    const uint16_t* row = source.row(matrix, output);
    for (int64_t input = 0; input < source.inputs; ++input) ++counts[row[input] >> 8];
  }
  std::array<uint8_t, 256> bytes;
  std::iota(bytes.begin(), bytes.end(), 0);
  std::stable_sort(bytes.begin(), bytes.end(), [&](int a, int b) { return counts[a] > counts[b]; });
  std::copy_n(bytes.begin(), kCommonBytes, header.common);
}

void build_index(CompactHeader* header, const Source& source, int64_t matrix) {
  *header = {0, source.outputs, source.inputs, panel_words(source.inputs), {}};
  choose_common_bytes(*header, source, matrix);
  const auto indices = indices_of(*header);
  const int64_t units = source.inputs / kUnitInputs;
  parallel_for(source.panels, source.inputs * kPanelOutputs, [&](int64_t panel) {
    uint64_t* wide = entry_of<uint64_t>(header, panel) + 1;
    std::fill_n(wide, header->panel_words - 1, 0);
    for (int output = 0; output < kPanelOutputs; ++output) {
      const uint16_t* row = source.row(matrix, panel * kPanelOutputs + output);
      for (int64_t unit = 0; unit < units; ++unit, row += kUnitInputs) {
        int found = 0;
        for (int input = 0; input < kUnitInputs; ++input) found |= indices[row[input] >> 8];
        if (found & kRare) wide[unit / kUnitsPerWord] |= uint64_t{1} << unit % kUnitsPerWord;
      }
    }
  });
  int64_t planes = ceil_div(index_end(source.outputs, source.inputs) * 8, kPlaneBytes);
  for (int64_t panel = 0; panel < source.panels; ++panel) {
    uint64_t* entry = entry_of<uint64_t>(header, panel);
    entry[0] = planes * kPlaneBytes;
    planes += 3 * units;
    for (int word = 1; word < header->panel_words; ++word)
      planes += __builtin_popcountll(entry[word]);
  }
  header->bytes = planes * kPlaneBytes;
}

void write_panel(char* matrix_data, const Source& source, int64_t matrix, int64_t panel) {
  const auto* header = reinterpret_cast<const CompactHeader*>(matrix_data);
  const uint64_t* entry = entry_of<const uint64_t>(header, panel);
  const auto indices = indices_of(*header);
  const uint16_t* rows[kPanelOutputs];
  for (int output = 0; output < kPanelOutputs; ++output) {
    rows[output] = source.row(matrix, panel * kPanelOutputs + output);
  }
  char* target = matrix_data + entry[0];
  for (int64_t unit = 0; unit < source.inputs / kUnitInputs; ++unit) {
    uint16_t ordered[2 * kPlaneBytes];
    for (int output = 0; output < kPanelOutputs; ++output) {
      for (int input = 0; input < kUnitInputs; input += 2) {
        std::memcpy(ordered + input / 4 * kPlaneBytes + place_of(output, input),
                    rows[output] + unit * kUnitInputs + input, 2 * sizeof(uint16_t));
      }
    }
    for (const uint16_t weight : ordered) *target++ = static_cast<char>(weight);
    if (is_wide(entry, unit)) {
      for (const uint16_t weight : ordered) *target++ = static_cast<char>(weight >> 8);
    } else {
      for (int place = 0; place < kPlaneBytes; ++place) {
        *target++ = static_cast<char>(indices[ordered[place] >> 8] |
                                      indices[ordered[kPlaneBytes + place] >> 8] << 4);
      }
    }
  }
}

void require_header(const char* name, const Tensor& packed, int64_t matrix, int64_t outputs,
                    int64_t inputs) {
  const auto* header = reinterpret_cast<const CompactHeader*>(packed.row(matrix));
  require(packed.row_size() >= index_end(outputs, inputs) * 8 && header->outputs == outputs &&
              header->inputs == inputs && header->bytes <= packed.row_size(),
          name, " is not a compact weight of ", outputs, " outputs and ", inputs, " inputs");
}

}  // namespace

void require_compact(const char* name, const Tensor& packed, DType dtype, int64_t matrices,
                     int64_t outputs, int64_t inputs) {
  require(dtype == DType::kBFloat16, name, " holds bfloat16, and cannot be used with ", dtype);
  require_tensor(name, packed, DType::kInt8, {matrices, kAnySize});
  if (packed.sizes[0] > 0) require_header(name, packed, 0, outputs, inputs);
}

void expand_row(char* target, const void* matrix, int64_t output) {
  const auto* header = static_cast<const CompactHeader*>(matrix);
  const uint64_t* entry = entry_of<const uint64_t>(header, output / kPanelOutputs);
  const uint8_t* planes = static_cast<const uint8_t*>(matrix) + entry[0];
  for (int64_t unit = 0; unit < header->inputs / kUnitInputs; ++unit) {
    const bool wide = is_wide(entry, unit);
    for (int input = 0; input < kUnitInputs; ++input) {
      const uint8_t* first = planes + place_of(output % kPanelOutputs, input);
      const int half = input / 4;
      *target++ = first[half * kPlaneBytes];
      *target++ = wide ? first[(2 + half) * kPlaneBytes]
                       : header->common[first[2 * kPlaneBytes] >> half * 4 & 15];
    }
    planes += (3 + wide) * kPlaneBytes;
  }
}

void survey_weight(const Tensor& index, const Tensor& weight) {
  const Source source(weight);
  require_tensor("index", index, DType::kInt64,
                 {source.matrices, index_end(source.outputs, source.inputs)});
  for (int64_t matrix = 0; matrix < source.matrices; ++matrix) {
    build_index(reinterpret_cast<CompactHeader*>(index.row(matrix)), source, matrix);
  }
}

void compact_weight(const Tensor& packed, const Tensor& weight) {
  const Source source(weight);
  require_tensor("packed", packed, DType::kInt8, {source.matrices, kAnySize});
  for (int64_t matrix = 0; matrix < source.matrices; ++matrix) {
    require_header("packed", packed, matrix, source.outputs, source.inputs);
  }
  parallel_for(source.matrices * source.panels, source.inputs * kPanelOutputs, [&](int64_t index) {
    const int64_t matrix = index / source.panels;
    write_panel(packed.row(matrix), source, matrix, index % source.panels);
  });
}

}  // namespace backend_plugin
