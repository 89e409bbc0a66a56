// Runs a recorded list of op calls. Python calls these through ctypes.
//
// The list is a sequence of 64-bit words. Each call is the op's number followed by its arguments. A
// float argument is stored as its bits, and a tensor as the address of its description, or 0 for
// None. A description holds the data's address, the DType, the rank, the sizes and the strides.
#pragma once

#include <cstdint>

#pragma GCC visibility push(default)
extern "C" {
// Returns the name of the op with that number, or null past the last.
const char* backend_plugin_op_name(int number);
// Returns null on success, and otherwise the message of the call that failed. The message stays
// valid until this thread's next replay.
const char* backend_plugin_replay(const int64_t* words, int64_t count);
}
#pragma GCC visibility pop
