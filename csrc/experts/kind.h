#pragma once

namespace backend_plugin {

// The values are those of backend_plugin.core.ops.ExpertActivation.
enum class ExpertActivation { kSilu, kGelu, kGeluTanh, kClampedSilu, kGptOss, kReluSquared };
constexpr int kExpertActivations = 6;

}  // namespace backend_plugin
