// The ops elementwise and gather_rows, which a replay calls in place of torch's.
#include <array>
#include <cstring>

#include "common/parallel.h"
#include "common/scratch.h"
#include "dispatch/kernels.h"
#include "ops.h"

namespace backend_plugin {
namespace {

constexpr int kMaxRank = 8;
// A row is taken in pieces of this many elements, so that its float32 copies stay in the L1 cache.
constexpr int64_t kPieceSize = 1024;
constexpr int kOperands = 3;  // out, x and y

struct Dimension {
  int64_t size;
  std::array<int64_t, kOperands> strides;
};

// The dimensions of the loops, innermost first.
struct Loops {
  Dimension dimensions[kMaxRank] = {{1, {1, 1, 1}}};
  int rank = 0;
};

int64_t broadcast_stride(const char* name, const Tensor& tensor, const Tensor& out, int64_t back) {
  require(tensor.rank <= out.rank, name, " must broadcast to ", out, ", not be ", tensor);
  if (back > tensor.rank || tensor.sizes[tensor.rank - back] == 1) return 0;
  require(tensor.sizes[tensor.rank - back] == out.sizes[out.rank - back], name,
          " must broadcast to ", out, ", not be ", tensor);
  return tensor.strides[tensor.rank - back];
}

// Joins each dimension to the one inside it where all operands allow, to make the rows long.
Loops plan_loops(const Tensor& out, const Tensor& x, const Tensor& y) {
  require(out.rank >= 1 && out.rank <= kMaxRank, "out must have from 1 to ", kMaxRank,
          " dimensions, not ", out.rank);
  Loops loops;
  for (int64_t back = 1; back <= out.rank; ++back) {
    const Dimension next{out.sizes[out.rank - back],
                         {out.strides[out.rank - back], broadcast_stride("x", x, out, back),
                          broadcast_stride("y", y, out, back)}};
    if (next.size == 1) continue;
    Dimension& inner = loops.dimensions[std::max(loops.rank - 1, 0)];
    bool continues = loops.rank > 0;
    for (int operand = 0; operand < kOperands; ++operand) {
      continues &= next.strides[operand] == inner.strides[operand] * inner.size;
    }
    if (continues) {
      inner.size *= next.size;
    } else {
      loops.dimensions[loops.rank++] = next;
    }
  }
  return loops;
}

void require_floats(const char* name, const Tensor& tensor) {
  require(static_cast<int>(tensor.dtype) < kFloatingDTypes, name,
          " must be bfloat16, float16 or float32, not ", tensor.dtype);
}

}  // namespace

void elementwise(const Tensor& out, const Tensor& x, const OptionalTensor& y_tensor, double scalar,
                 int64_t arithmetic) {
  float narrow_scalar = static_cast<float>(scalar);
  const Tensor y = y_tensor.value_or(Tensor{&narrow_scalar, DType::kFloat32, 0, nullptr, nullptr});
  require_floats("out", out);
  require_floats("x", x);
  require_floats("y", y);
  require(arithmetic >= 0 && arithmetic < kArithmeticKinds, "unknown arithmetic ", arithmetic);
  const auto kind = static_cast<Arithmetic>(arithmetic);
  const bool reads_x = kind != Arithmetic::kSecond, reads_y = kind != Arithmetic::kFirst;
  const Tensor &first = reads_x ? x : y, &second = reads_y ? y : x;
  const Loops loops = plan_loops(out, first, second);
  const Dimension& row = loops.dimensions[0];
  const int64_t pieces = ceil_div(row.size, kPieceSize);
  int64_t count = pieces;
  for (int level = 1; level < loops.rank; ++level) count *= loops.dimensions[level].size;

  const bool is_plain = first.dtype == out.dtype && second.dtype == out.dtype &&
                        row.strides == std::array<int64_t, kOperands>{1, 1, 1};
  const Kernels &of_out = kernels_for(out.dtype), &of_floats = kernels_for(DType::kFloat32);
  const auto widen_first = kernels_for(first.dtype).widen_row;
  const auto widen_second = kernels_for(second.dtype).widen_row;
  parallel_for(count, std::min(row.size, kPieceSize), [&](int64_t index) {
    const int64_t start = index % pieces * kPieceSize;
    const int64_t size = std::min(kPieceSize, row.size - start);
    int64_t offsets[kOperands];
    for (int operand = 0; operand < kOperands; ++operand) {
      offsets[operand] = start * row.strides[operand];
    }
    index /= pieces;
    for (int level = 1; level < loops.rank; index /= loops.dimensions[level++].size) {
      const Dimension& dimension = loops.dimensions[level];
      for (int operand = 0; operand < kOperands; ++operand) {
        offsets[operand] += index % dimension.size * dimension.strides[operand];
      }
    }
    char *target = out.at(offsets[0]), *a = first.at(offsets[1]), *b = second.at(offsets[2]);
    if (is_plain) return of_out.combine_rows(target, a, b, size, kind);
    alignas(kCacheLineBytes) float wide_a[kPieceSize], wide_b[kPieceSize];
    widen_first(wide_a, a, row.strides[1], size);
    if (reads_x && reads_y) {
      widen_second(wide_b, b, row.strides[2], size);
      of_floats.combine_rows(wide_a, wide_a, wide_b, size, kind);
    }
    of_out.narrow_row(target, row.strides[0], wide_a, size);
  });
}

void gather_rows(const Tensor& out, const Tensor& table, const Tensor& indices) {
  require_floating("table", table);
  require_tensor("table", table, table.dtype, {kAnySize, kAnySize});
  require_tensor("indices", indices, DType::kInt64, {kAnySize});
  require_tensor("out", out, table.dtype, {indices.sizes[0], table.sizes[1]});
  const int64_t* rows = indices.as<int64_t>();
  for (int64_t index = 0; index < indices.sizes[0]; ++index) {
    require(rows[index] >= 0 && rows[index] < table.sizes[0], "index ", rows[index],
            " is outside the table's ", table.sizes[0], " rows");
  }
  const int64_t bytes = table.row_size() * table.element_bytes();
  parallel_for(bytes > 0 ? indices.sizes[0] : 0, table.row_size(),
               [&](int64_t index) { std::memcpy(out.row(index), table.row(rows[index]), bytes); });
}

}  // namespace backend_plugin
