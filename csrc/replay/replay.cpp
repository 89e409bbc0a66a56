#include "replay/replay.h"

#include <cstring>
#include <string>
#include <vector>

#include "common/team.h"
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

struct Replay {
  const int64_t* begin;
  const int64_t* end;
  std::optional<std::string> error;
};

void make_calls(void* context) {
  Replay& replay = *static_cast<Replay*>(context);
  try {
    for (WordReader reader{replay.begin}; reader.next < replay.end;) {
      numbered_ops().at(*reader.next++).call(reader);
    }
  } catch (const std::exception& failure) {
    replay.error = failure.what();
  }
}

}  // namespace
}  // namespace backend_plugin

using namespace backend_plugin;

const char* backend_plugin_op_name(int number) {
  const auto& ops = numbered_ops();
  return number >= 0 && number < static_cast<int>(ops.size()) ? ops[number].name : nullptr;
}

const char* backend_plugin_replay(const int64_t* words, int64_t count) {
  thread_local std::string error;
  Replay replay{words, words + count, std::nullopt};
  try {
    lead_team(make_calls, &replay);
  } catch (const std::exception& failure) {
    replay.error = failure.what();
  }
  return replay.error ? (error = *replay.error).c_str() : nullptr;
}
