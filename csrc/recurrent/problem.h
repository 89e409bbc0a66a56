// The descriptions of the recurrent ops' calls that they hand to their kernels.
//
// The kernels advance one token at a time, and the state holds everything that they carry from one
// token to the next. A result therefore does not depend on where chunked prefill cuts a sequence.
#pragma once

#include "common/head_tensor.h"

namespace backend_plugin {

constexpr int32_t kNoSlot = -1;
// Published models use a width of 3 or 4. The limit sizes the kernel's arrays of row pointers.
constexpr int kMaxConvWidth = 16;
// Threads divide the channels in slices of this size, which are whole vectors and cache lines.
constexpr int kConvSliceChannels = 256;
// Threads that outnumber the slices also divide the tokens, in up to this many shares.
constexpr int kMostConvShares = 12;

// Threads divide a scan's columns in runs of this many, which are whole strips (see strip.h).
constexpr int kMostStripColumns = 32;

// One thread's work: all of a request's tokens, for a range of heads or of channel slices.
struct RecurrentTask {
  int64_t first_token;
  int64_t end_token;
  int32_t read_slot;
  const int32_t* write_slots;  // of all tokens in the batch
  int first_part;
  int end_part;
  // Where threads outnumber the parts, a task has only this share of one: of a head's columns in a
  // scan, and of the tokens in a convolution.
  int share = 0;
  int shares = 1;
};

struct RowTensor {
  void* data;
  int64_t row_stride;
};

struct ConvProblem {
  RowTensor out;
  RowTensor x;
  RowTensor weight;
  const void* bias;  // or null
  RowTensor state;   // of slot 0
  int64_t slot_stride;
  int width;
  int channels;
};

// Both scans keep a matrix of [key_size, value_size] per head. At each token it decays, gains the
// outer product of the key and an update, and is read with the query. Mamba2's b, c and x are the
// key, the query and the value.
struct ScanProblem {
  HeadTensor out;
  HeadTensor query;
  HeadTensor key;
  HeadTensor value;
  // These three have one number for each head or, if each row decays at its own pace, a key's size.
  HeadTensor dt;
  RowTensor rate;
  RowTensor dt_bias;
  RowTensor beta;  // the gated delta rule only
  float beta_scale;
  const float* skip;  // Mamba2 only
  float* state;
  int64_t slot_stride;
  int group;  // heads per key
  int key_size;
  int value_size;
};

// Threads divide Mamba1's channels in slices of this size. With the usual state size of 16, a
// slice's state and rates take 8 KiB of the L1 cache.
constexpr int kMamba1SliceChannels = 64;

// Mamba1 has no heads. Each channel keeps a column of `state_size` numbers, and each of those
// decays at its own pace.
struct Mamba1Problem {
  RowTensor out;
  RowTensor x;
  RowTensor b;
  RowTensor c;
  RowTensor dt;
  RowTensor rate;
  const float* dt_bias;
  const float* skip;
  RowTensor state;  // of slot 0
  int64_t slot_stride;
  int state_size;
  int channels;
};

}  // namespace backend_plugin
