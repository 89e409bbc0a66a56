#pragma once

namespace backend_plugin {

// The values are those of backend_plugin.core.ops.Activation.
enum class Activation { kSilu, kGelu, kGeluTanh };
constexpr int kActivations = 3;

}  // namespace backend_plugin
