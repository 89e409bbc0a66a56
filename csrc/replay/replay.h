// Runs a recorded list of op calls. Python calls these through ctypes.
//
// A list is 64-bit words: for each call, the op's number and then its arguments. A float is its
// bits. A tensor is the address of its description, or 0 for none. A description is the address of
// the data, the DType, the rank, the sizes and the strides.
#pragma once

#include <cstdint>

#pragma GCC visibility push(default)
extern "C" {
// The op of that number. Null past the last.
const char* backend_plugin_op_name(int number);
// Returns null, or else the error of the call that failed, which lasts until this thread's next.
const char* backend_plugin_replay(const int64_t* words, int64_t count);
}
#pragma GCC visibility pop
