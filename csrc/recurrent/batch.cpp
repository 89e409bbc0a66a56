#include "recurrent/batch.h"

#include <utility>

namespace backend_plugin {
namespace {

// A task prefetches only within its own heads, so each starts with cache misses. Two tasks per
// thread limit those, and still let the threads even out.
constexpr int kTasksPerThread = 2;

void require_slots(const char* name, const Tensor& tensor, int64_t count, int64_t slots) {
  require_tensor(name, tensor, DType::kInt32, {count});
  for (int64_t index = 0; index < count; ++index) {
    const int32_t slot = tensor.as<int32_t>()[index];
    require(slot >= kNoSlot && slot < slots, name, " has slot ", slot, ", outside the state's ",
            slots, " slots");
  }
}

int64_t tokens_of(const RecurrentTask& task) { return task.end_token - task.first_token; }

// Every share stages the keys anew, so this returns the fewest that finish soonest.
int choose_shares(int parts, int most, int64_t threads) {
  const auto duration = [&](int shares) {
    return ceil_div(int64_t{parts} * shares, threads) * ceil_div(most, shares);
  };
  int best = 1;
  for (int shares = 2; shares <= most && threads > parts; ++shares) {
    if (duration(shares) < duration(best)) best = shares;
  }
  return best;
}

}  // namespace

RecurrentBatch::RecurrentBatch(int64_t tokens, int64_t slots, const Tensor& query_starts,
                               const Tensor& read_slots, const Tensor& write_slots)
    : tokens_(tokens) {
  require_tensor("read_slots", read_slots, DType::kInt32, {kAnySize});
  const int64_t count = read_slots.sizes[0];
  require_query_starts(query_starts, count, tokens);
  require_slots("read_slots", read_slots, count, slots);
  require_slots("write_slots", write_slots, tokens, slots);
  const int32_t* starts = query_starts.as<int32_t>();
  for (int64_t index = 0; index < count; ++index) {
    if (starts[index] == starts[index + 1]) continue;
    requests_.push_back({starts[index], starts[index + 1], read_slots.as<int32_t>()[index],
                         write_slots.as<int32_t>(), 0, 0});
  }
  if (requests_.size() > 1) require_unshared_writes();
}

// Requests run in parallel, so the result would depend on timing if one wrote a slot that another
// uses.
void RecurrentBatch::require_unshared_writes() const {
  std::vector<std::pair<int32_t, size_t>> writes;  // slot and request
  for (size_t index = 0; index < requests_.size(); ++index) {
    const RecurrentTask& request = requests_[index];
    for (int64_t token = request.first_token; token < request.end_token; ++token) {
      const int32_t slot = request.write_slots[token];
      if (slot != kNoSlot) writes.emplace_back(slot, index);
    }
  }
  std::sort(writes.begin(), writes.end());
  for (size_t index = 1; index < writes.size(); ++index) {
    require(writes[index].first != writes[index - 1].first || writes[index] == writes[index - 1],
            "two requests write slot ", writes[index].first);
  }
  for (size_t index = 0; index < requests_.size(); ++index) {
    const int32_t slot = requests_[index].read_slot;
    const auto write = std::lower_bound(writes.begin(), writes.end(), std::pair{slot, size_t{0}});
    require(write == writes.end() || write->first != slot || write->second == index,
            "one request reads slot ", slot, ", which another writes");
  }
}

std::vector<RecurrentTask> RecurrentBatch::split(int parts, int most_shares, int threads) const {
  std::vector<RecurrentTask> tasks;
  const int64_t wanted = threads == 1 ? 1 : threads * kTasksPerThread;
  for (RecurrentTask task : requests_) {
    const int64_t pieces = std::min<int64_t>(parts, ceil_div(wanted * tokens_of(task), tokens_));
    task.shares = choose_shares(parts, most_shares, ceil_div(threads * tokens_of(task), tokens_));
    for (int64_t piece = 0; piece < pieces; ++piece) {
      task.first_part = static_cast<int>(parts * piece / pieces);
      task.end_part = static_cast<int>(parts * (piece + 1) / pieces);
      for (task.share = 0; task.share < task.shares; ++task.share) tasks.push_back(task);
    }
  }
  // Costly tasks go first, so that cheap ones even out the threads at the end.
  const auto cost = [](const RecurrentTask& task) {
    return tokens_of(task) * (task.end_part - task.first_part) / task.shares;
  };
  std::stable_sort(tasks.begin(), tasks.end(), [&](const RecurrentTask& a, const RecurrentTask& b) {
    return cost(a) > cost(b);
  });
  return tasks;
}

}  // namespace backend_plugin
