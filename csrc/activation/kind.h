#pragma once

namespace backend_plugin {

// The values are those of backend_plugin.core.ops.Activation, which has no sigmoid.
enum class Activation { kSilu, kGelu, kGeluTanh, kSigmoid };
constexpr int kActivations = 4, kGatedActivations = 3;

}  // namespace backend_plugin
