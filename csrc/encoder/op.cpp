// The op encoder_attention, in which each token sees its whole sequence, or a window on both sides.
#include <cmath>

#include "attention/batch.h"
#include "common/parallel.h"
#include "dispatch/kernels.h"
#include "ops.h"

namespace backend_plugin {
namespace {

// This is far above any model's, and keeps the offsets in a task's working memory inside an int.
constexpr int64_t kMaxHeadSize = 4096;
// With this many tasks for each thread, the last one to finish keeps the others waiting little.
constexpr int64_t kTasksPerThread = 4;
// Fewer multiply-adds than this take about as long as handing work to other threads.
constexpr int64_t kMinParallelWork = 1 << 16;

EncoderProblem describe(const Tensor& out, const Tensor& query, const Tensor& key,
                        const Tensor& value, double scale, int64_t window) {
  require_query_and_out(query, out);
  const int64_t tokens = query.sizes[0], heads = query.sizes[1];
  const int64_t head_size = query.sizes[2], value_size = out.sizes[2];
  require_tensor("key", key, query.dtype, {tokens, kAnySize, head_size});
  require_tensor("value", value, query.dtype, {tokens, key.sizes[1], value_size});
  require(heads > 0 && key.sizes[1] > 0 && heads % key.sizes[1] == 0, "the ", heads,
          " query heads must be a multiple of the key's ", key.sizes[1], " heads");
  require(std::min(head_size, value_size) > 0 && std::max(head_size, value_size) <= kMaxHeadSize,
          "the head size and the value size must be from 1 to ", kMaxHeadSize, ", not ", head_size,
          " and ", value_size);
  require(query.rows() <= kMaxPosition, "query may hold at most ", kMaxPosition, " rows");
  require(std::isfinite(scale), "scale must be finite, not ", scale);
  return {heads_of(query),
          heads_of(key),
          heads_of(value),
          heads_of(out),
          static_cast<int>(head_size),
          static_cast<int>(value_size),
          static_cast<int>(heads / key.sizes[1]),
          checked_window(window),
          static_cast<float>(scale)};
}

}  // namespace

void encoder_attention(const Tensor& out, const Tensor& query, const Tensor& key,
                       const Tensor& value, const Tensor& query_starts, double scale,
                       int64_t window) {
  const EncoderProblem problem = describe(out, query, key, value, scale, window);
  require_tensor("query_starts", query_starts, DType::kInt32, {kAnySize});
  require(query_starts.sizes[0] > 0, "query_starts must not be empty");
  const int64_t sequences = query_starts.sizes[0] - 1;
  require_query_starts(query_starts, sequences, query.sizes[0]);
  const int32_t* starts = query_starts.as<int32_t>();

  const int64_t grains = query.rows() / (kTasksPerThread * thread_count() * kEncoderQueryGrain);
  const int most = std::clamp<int64_t>(grains * kEncoderQueryGrain, kEncoderQueryGrain,  //
                                       kMaxEncoderQueries);
  std::vector<EncoderTask> tasks;
  double work = 0;
  for (int64_t index = 0; index < sequences; ++index) {
    const int length = starts[index + 1] - starts[index];
    for (int head = 0; head < query.sizes[1]; ++head) {
      for (int first = 0; first < length; first += most) {
        tasks.push_back({starts[index], length, head, first, std::min(most, length - first)});
      }
      work += 1.0 * length * length * (problem.head_size + problem.value_size);
    }
  }
  const auto attend = kernels_for(query.dtype).attend_encoder;
  parallel_queue(static_cast<int64_t>(tasks.size()), work < kMinParallelWork ? 1 : thread_count(),
                 [&](int64_t index) { attend(problem, tasks[index]); });
}

}  // namespace backend_plugin
