// A binding that takes op calls on standard input; tests/support/remote_ops.py is its client.
// Each storage gets a heap block of its exact size, so that a sanitizer sees any overrun.
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <string>
#include <thread>
#include <vector>

#include "common/parallel.h"
#include "ops.h"

namespace backend_plugin {
namespace {

int threads = 1;

void receive(void* target, size_t bytes) {
  if (bytes > 0 && std::fread(target, 1, bytes, stdin) != bytes) std::exit(0);
}

template <typename T>
T receive() {
  T value;
  receive(&value, sizeof value);
  return value;
}

template <typename Sequence>
Sequence receive_sequence() {
  Sequence items(receive<int64_t>(), 0);
  receive(items.data(), items.size() * sizeof items[0]);
  return items;
}

template <typename Sequence>
void send_sequence(const Sequence& items) {
  const int64_t size = items.size();
  std::fwrite(&size, sizeof size, 1, stdout);
  if (size > 0) std::fwrite(items.data(), sizeof items[0], size, stdout);
}

struct StreamReader {
  std::vector<std::vector<char>> storages;
  std::deque<std::vector<int64_t>> shapes;

  int64_t read(As<int64_t>) { return receive<int64_t>(); }
  double read(As<double>) { return receive<double>(); }
  bool read(As<bool>) { return receive<int64_t>() != 0; }
  Tensor read(As<Tensor>) {
    char* storage = storages.at(receive<int64_t>()).data();
    const int64_t offset = receive<int64_t>();
    const auto dtype = static_cast<DType>(receive<int64_t>());
    const auto& sizes = shapes.emplace_back(receive_sequence<std::vector<int64_t>>());
    const auto& strides = shapes.emplace_back(receive_sequence<std::vector<int64_t>>());
    return {storage + offset, dtype, static_cast<int64_t>(sizes.size()), sizes.data(),
            strides.data()};
  }
  OptionalTensor read(As<OptionalTensor>) {
    return read(As<bool>{}) ? OptionalTensor(read(As<Tensor>{})) : std::nullopt;
  }
};

void serve_one_call() {
  const auto wanted = receive_sequence<std::string>();
  threads = static_cast<int>(receive<int64_t>());
  StreamReader reader;
  reader.storages.resize(receive<int64_t>());
  for (auto& storage : reader.storages) storage = receive_sequence<std::vector<char>>();
  std::string error;
  try {
    for_each_op([&](const char* name, const char*, auto op) {
      if (wanted == name) op.call(reader);
    });
  } catch (const std::invalid_argument& refusal) {
    error = refusal.what();
  }
  send_sequence(error);
  for (const auto& storage : reader.storages) send_sequence(storage);
  std::fflush(stdout);
}

}  // namespace

int thread_count() { return threads; }

void run_on_threads(int64_t count, int64_t grain, RangeFunction function, void* context) {
  const int64_t share = std::max(grain, (count + threads - 1) / threads);
  std::vector<std::thread> pool;
  for (int64_t begin = share; begin < count; begin += share) {
    pool.emplace_back(function, begin, std::min(begin + share, count), context);
  }
  function(0, std::min(share, count), context);
  for (std::thread& thread : pool) thread.join();
}

}  // namespace backend_plugin

int main() {
  while (true) backend_plugin::serve_one_call();
}
