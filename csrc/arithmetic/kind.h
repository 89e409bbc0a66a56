#pragma once

namespace backend_plugin {

// The values are those of Arithmetic, in backend_plugin/devices/cpu/replay/native_ops.py.
enum class Arithmetic { kFirst, kSecond, kAdd, kSubtract, kMultiply, kDivide, kMaximum };
constexpr int kArithmeticKinds = 7;

}  // namespace backend_plugin
