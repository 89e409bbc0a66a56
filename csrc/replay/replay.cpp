#include "replay/replay.h"

#include <cstring>
#include <string>
#include <vector>

#include "ops.h"

namespace backend_plugin {
namespace {

struct WordReader {
  const int64_t* next;

  int64_t read(As<int64_t>) { return *next++; }
  bool read(As<bool>) { return *next++ != 0; }
  double read(As<double>) {
    double value;
    std::memcpy(&value, next++, sizeof value);
    return value;
  }
  Tensor read(As<Tensor>) { return *read(As<OptionalTensor>{}); }
  OptionalTensor read(As<OptionalTensor>) {
    const auto* words = reinterpret_cast<const int64_t*>(*next++);
    if (words == nullptr) return std::nullopt;
    const int64_t rank = words[2];
    return Tensor{reinterpret_cast<void*>(words[0]), static_cast<DType>(words[1]), rank, words + 3,
                  words + 3 + rank};
  }
};

struct NumberedOp {
  const char* name;
  void (*call)(WordReader&);
};

const std::vector<NumberedOp>& numbered_ops() {
  static const std::vector<NumberedOp> ops = [] {
    std::vector<NumberedOp> found;
    for_each_op([&](const char* name, const char*, auto op) {
      found.push_back({name, [](WordReader& reader) { decltype(op)::call(reader); }});
    });
    return found;
  }();
  return ops;
}

}  // namespace
}  // namespace backend_plugin

using namespace backend_plugin;

const char* backend_plugin_op_name(int number) {
  const auto& ops = numbered_ops();
  return number >= 0 && number < static_cast<int>(ops.size()) ? ops[number].name : nullptr;
}

const char* backend_plugin_replay(const int64_t* words, int64_t count) {
  const auto& ops = numbered_ops();
  try {
    for (WordReader reader{words}; reader.next < words + count;) {
      ops.at(*reader.next++).call(reader);
    }
    return nullptr;
  } catch (const std::exception& failure) {
    thread_local std::string error;
    error = failure.what();
    return error.c_str();
  }
}
