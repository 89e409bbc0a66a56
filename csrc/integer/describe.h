// Works out where the parts of an integer weight's panel lie.
#pragma once

#include "linear/format.h"

namespace backend_plugin {

// Throws if the fields of `format` do not go together.
IntegerLayout describe_integers(const WeightFormat& format, int64_t inputs);

}  // namespace backend_plugin
