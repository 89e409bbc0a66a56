// One thread works on a whole row, so a row's result depends on neither the batch nor the threads.
#include <algorithm>
#include <cmath>

#include "common/parallel.h"
#include "dispatch/kernels.h"
#include "sampling/ops.h"

namespace backend_plugin {
namespace {

// A scattered logit takes a cache line of its own, which holds this many.
constexpr int64_t kLogitsPerLine = 16;

// Returns the size of the vocabulary.
int require_logits(const char* name, const Tensor& logits) {
  require_tensor(name, logits, DType::kFloat32, {kAnySize, kAnySize});
  require(logits.sizes[1] >= 1 && logits.sizes[1] <= kLargestVocab, name, " must have from 1 to ",
          kLargestVocab, " columns, not ", logits.sizes[1]);
  return static_cast<int>(logits.sizes[1]);
}

// Returns their number. They must ascend, so that no two threads get the same row.
int64_t require_rows(const Tensor& rows, const Tensor& logits) {
  require_tensor("rows", rows, DType::kInt32, {kAnySize});
  int64_t before = -1;
  for (int64_t index = 0; index < rows.sizes[0]; ++index) {
    const int64_t row = rows.as<int32_t>()[index];
    require(row > before && row < logits.sizes[0], "rows must ascend from 0 to below ",
            logits.sizes[0], ", but entry ", index, " is ", row);
    before = row;
  }
  return rows.sizes[0];
}

const int32_t* require_starts(const Tensor& starts, int64_t rows, int64_t entries) {
  require_tensor("starts", starts, DType::kInt32, {rows + 1});
  const int32_t* first = starts.as<int32_t>();
  require(first[0] == 0 && first[rows] == entries && std::is_sorted(first, first + rows + 1),
          "starts must rise from 0 to ", entries);
  return first;
}

template <typename T>
T* row_of(const Tensor& tensor, int64_t row) {
  return reinterpret_cast<T*>(tensor.row(row));
}

// Rows differ in cost with their settings, so each thread takes the next one when it is free.
template <typename Body>
void for_each_row(int64_t rows, int64_t elements, const Body& body) {
  const int64_t threads = std::clamp<int64_t>(elements / kElementsPerThread, 1, thread_count());
  parallel_queue(rows, static_cast<int>(threads), body);
}

}  // namespace

void mask_logits(const Tensor& logits, const Tensor& rows, const Tensor& bitmasks) {
  const int vocab = require_logits("logits", logits);
  const int64_t count = require_rows(rows, logits);
  require_tensor("bitmasks", bitmasks, DType::kInt32, {count, kAnySize});
  const auto mask = sampling_kernels().mask;
  for_each_row(count, count * vocab, [&](int64_t index) {
    mask(row_of<float>(logits, rows.as<int32_t>()[index]), vocab, row_of<int32_t>(bitmasks, index),
         bitmasks.sizes[1]);
  });
}

void penalise_logits(const Tensor& logits, const Tensor& rows, const Tensor& starts,
                     const Tensor& seen, const Tensor& penalties) {
  const int vocab = require_logits("logits", logits);
  const int64_t count = require_rows(rows, logits);
  require_tensor("seen", seen, DType::kInt32, {kAnySize, 2});
  require(seen.sizes[0] <= 1 || seen.strides[0] == 2, "seen must be contiguous");
  const int32_t* first = require_starts(starts, count, seen.sizes[0]);
  require_tensor("penalties", penalties, DType::kFloat32, {count, 3});
  for (int64_t index = 0; index < count; ++index) {
    const Penalties& own = *row_of<Penalties>(penalties, index);
    require(own.repetition > 0 && std::isfinite(own.repetition) && std::isfinite(own.frequency) &&
                std::isfinite(own.presence),
            "row ", index, " of penalties must be finite, with a repetition penalty above 0");
  }
  const auto penalise = sampling_kernels().penalise;
  for_each_row(count, seen.sizes[0] * kLogitsPerLine, [&](int64_t index) {
    penalise(row_of<float>(logits, rows.as<int32_t>()[index]), vocab,
             *row_of<Penalties>(penalties, index), seen.as<SeenToken>() + first[index],
             first[index + 1] - first[index]);
  });
}

void choose_tokens(const Tensor& tokens, const Tensor& best_logits, const Tensor& logits,
                   const Tensor& draws, bool keep_processed) {
  const int vocab = require_logits("logits", logits);
  const int64_t rows = logits.sizes[0];
  require_tensor("tokens", tokens, DType::kInt64, {rows});
  require_tensor("best_logits", best_logits, DType::kFloat32, {rows});
  require_tensor("draws", draws, DType::kFloat32, {rows, 5});
  for (int64_t row = 0; row < rows; ++row) {
    const Draw& draw = *row_of<Draw>(draws, row);
    const auto require_range = [row](const char* name, float value, float most) {
      require(value >= 0 && value <= most, name, " must be from 0 to ", most, ", but row ", row,
              " of draws has ", value);
    };
    require_range("temperature", draw.temperature, INFINITY);
    require_range("top_k", draw.top_k, INFINITY);
    require_range("top_p", draw.top_p, 1);
    require_range("min_p", draw.min_p, 1);
    require_range("uniform", draw.uniform, 1);
  }
  const auto choose = sampling_kernels().choose;
  for_each_row(rows, rows * vocab, [&](int64_t row) {
    const Choice choice =
        choose(row_of<float>(logits, row), vocab, *row_of<Draw>(draws, row), keep_processed);
    tokens.as<int64_t>()[row] = choice.token;
    best_logits.as<float>()[row] = choice.best_logit;
  });
}

}  // namespace backend_plugin
