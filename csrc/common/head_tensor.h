// A kernel's view of a tensor of [tokens, heads, size].
#pragma once

#include <cstdint>

namespace backend_plugin {

struct HeadTensor {
  void* data;
  int64_t token_stride;
  int64_t head_stride;
};

}  // namespace backend_plugin
