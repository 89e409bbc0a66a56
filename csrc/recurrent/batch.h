// Checks a step's requests and their state slots, and shares them among threads.
#pragma once

#include <vector>

#include "common/parallel.h"
#include "common/tensor.h"
#include "recurrent/problem.h"

namespace backend_plugin {

class RecurrentBatch {
 public:
  RecurrentBatch(int64_t tokens, int64_t slots, const Tensor& query_starts,
                 const Tensor& read_slots, const Tensor& write_slots);

  // Cuts every request into tasks, and calls body(task) for each in parallel. A request has `parts`
  // independent parts, which are heads or slices of the channels. Each may be cut into up to
  // `most_shares` shares.
  template <typename Body>
  void run(int parts, int64_t elements_per_part, const Body& body, int most_shares = 1) const {
    const int threads =
        tokens_ * parts * elements_per_part < kElementsPerThread ? 1 : thread_count();
    const std::vector<RecurrentTask> tasks = split(parts, most_shares, threads);
    parallel_queue(static_cast<int64_t>(tasks.size()), threads,
                   [&](int64_t index) { body(tasks[index]); });
  }

 private:
  void require_unshared_writes() const;
  std::vector<RecurrentTask> split(int parts, int most_shares, int threads) const;

  int64_t tokens_;
  std::vector<RecurrentTask> requests_;  // those with tokens
};

}  // namespace backend_plugin
