#pragma once

namespace backend_plugin {

// The values are those of backend_plugin.core.ops.Gating.
enum class Gating { kSiluBefore, kSiluAfter, kSigmoidAfter };
constexpr int kGatings = 3;

}  // namespace backend_plugin
