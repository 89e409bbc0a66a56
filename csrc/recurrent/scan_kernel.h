// The gated delta rule and Mamba2's scan, for one request and a run of heads.
//
// There are two paths with the same results. A prefill is bound by arithmetic, so it keeps each
// strip of the state in the L1 cache for a block of tokens. A decode stores the state after every
// token and is bound by memory, so it streams: it reads one slot and writes the next in address
// order.
#pragma once

#include "common/scratch.h"
#include "recurrent/tokens.h"

namespace backend_plugin::ISA {

template <typename T, bool kDelta, bool kByRow, int kVectors>
class HeadScan {
  using Row = StripRow<kVectors>;
  using Tokens = StagedTokens<T, kDelta, kByRow, Row>;
  static constexpr int kColumns = Row::kColumns;
  // A streamed state is processed in bands of this many rows, one strip after another. Short bands
  // keep the accesses nearly sequential, and tall ones load and store the sums less often. The
  // delta rule does more arithmetic per byte, so it takes the taller ones.
  static constexpr int kBandRows = kDelta ? 8 : 2;
  // This many heads go through a block of tokens together, so that heads that share a key stage it
  // only once.
  static constexpr int kHeadsAtOnce = kDelta ? 2 : 4;

 public:
  HeadScan(const ScanProblem& problem, const RecurrentTask& task)
      : problem_(problem),
        task_(task),
        head_floats_(problem.key_size * problem.value_size),
        width_(round_up(problem.value_size, kColumns)),
        first_column_(width_ / kColumns * task.share / task.shares * kColumns),
        end_column_(width_ / kColumns * (task.share + 1) / task.shares * kColumns),
        update_(static_cast<float*>(thread_scratch(Scratch::kKernel, scratch_bytes()))),
        sums_(update_ + width_),
        strips_(sums_ + width_ + Tokens::floats_needed(problem)),
        tokens_(problem, sums_ + width_) {}

  void run() { streams() ? stream() : scan_blocks(); }

 private:
  size_t scratch_bytes() const {
    const size_t heads = streams() ? 0 : lesser(kHeadsAtOnce, task_.end_part - task_.first_part);
    return ((2 + heads * problem_.key_size) * width_ + Tokens::floats_needed(problem_)) *
           sizeof(float);
  }
  float* state_of(int32_t slot, int head) const {
    return problem_.state + slot * problem_.slot_stride + int64_t{head} * head_floats_;
  }

  bool streams() const {
    if (task_.read_slot == kNoSlot || width_ != problem_.value_size) return false;
    for (int64_t token = task_.first_token; token < task_.end_token; ++token) {
      if (task_.write_slots[token] == kNoSlot) return false;
    }
    return task_.end_token - task_.first_token <= kScanBlockTokens;
  }

  void stream() {
    const int count = static_cast<int>(task_.end_token - task_.first_token);
    for (int head = task_.first_part; head < task_.end_part; ++head) {
      tokens_.stage(head, task_.first_token, count);
      const float* source = state_of(task_.read_slot, head);
      // The delta rule makes two passes over a state, which gives it time to prefetch the whole
      // state of the next head. Mamba2 makes one, and prefetches 2 KiB ahead of where it reads.
      constexpr int kLeadFloats = 512;
      const float* next_head = head + 1 < task_.end_part ? source + head_floats_ : nullptr;
      const float* ahead = kDelta ? next_head : source + kLeadFloats;
      for (int index = 0; index < count; ++index) {
        float* target = state_of(task_.write_slots[task_.first_token + index], head);
        stream_token(index, source, target, index == 0 && task_.shares == 1 ? ahead : nullptr);
        source = target;
      }
    }
  }

  // Advances the state by one token, from `source` to `target`. Unless `ahead` is null, it also
  // prefetches as many bytes from there as a state has.
  [[gnu::noinline, gnu::flatten]] void stream_token(int index, const float* source, float* target,
                                                    const float* ahead) const {
    constexpr int kPasses = kDelta ? 2 : 1, kLineFloats = kCacheLineBytes / sizeof(float);
    const int rows = problem_.key_size, width = width_;
    const int begin = first_column_, end = end_column_;
    float *const sums = sums_, *const update = update_;
    const auto pass = [&](const auto& body) {
      for (int column = begin; column < end; column += kColumns) Row{}.write(sums + column);
      const auto band = [&](int row, int band_rows) {
        for (int column = begin; column < end; column += kColumns) {
          if (ahead != nullptr) {
            SIMD_UNROLL for (int at = 0; at < kBandRows * kColumns / kPasses; at += kLineFloats) {
              fetch_into_l2(ahead + at);
            }
            ahead += band_rows * kColumns / kPasses;
          }
          const int at = row * width + column;
          Row sum = Row::read(sums + column);
          body(StateStrip<Row>{source + at, target + at, width, band_rows}, row, column, sum);
          sum.write(sums + column);
        }
      };
      int row = 0;
      for (; row + kBandRows <= rows; row += kBandRows) band(row, kBandRows);
      for (; row < rows; ++row) band(row, 1);
    };
    const float *key = tokens_.key(index), *query = tokens_.query(index);
    if constexpr (kDelta) {
      const float* recall_key = tokens_.recall_key(index);
      pass([&](const auto& strip, int row, int, Row& sum) { strip.recall(recall_key + row, sum); });
    }
    for (int column = begin; column < end; column += kColumns) {
      tokens_.update(index, column, kDelta ? Row::read(sums + column) : Row{})
          .write(update + column);
    }
    pass([&](const auto& strip, int row, int column, Row& sum) {
      strip.advance(tokens_.kept(index, row), key + row, Row::read(update + column), query + row,
                    sum);
    });
    for (int column = begin; column < end; column += kColumns) {
      tokens_.write_output(index, column, Row::read(sums + column));
    }
  }

  void scan_blocks() {
    for (int begin = task_.first_part; begin < task_.end_part; begin += kHeadsAtOnce) {
      for (int64_t first = task_.first_token; first < task_.end_token; first += kScanBlockTokens) {
        const int count =
            static_cast<int>(lesser<int64_t>(kScanBlockTokens, task_.end_token - first));
        float* cells = strips_;
        for (int head = begin; head < lesser(begin + kHeadsAtOnce, task_.end_part); ++head) {
          tokens_.stage(head, first, count);
          for (int column = first_column_; column < end_column_; column += kColumns) {
            scan_strip(cells, head, column, first, count);
            cells += problem_.key_size * kColumns;
          }
        }
      }
    }
  }

  // `cells` is the strip's working copy, [key_size][kColumns].
  [[gnu::noinline, gnu::flatten]] void scan_strip(float* cells, int head, int column, int64_t first,
                                                  int count) const {
    const int rows = problem_.key_size, columns = tokens_.columns_from(column);
    const auto stored_row = [&](int32_t slot, int row) {
      return state_of(slot, head) + row * problem_.value_size + column;
    };
    for (int row = 0; first == task_.first_token && row < rows; ++row) {
      const int32_t slot = task_.read_slot;
      (slot == kNoSlot ? Row{} : Row::read(stored_row(slot, row), columns))
          .write(cells + row * kColumns);
    }
    const StateStrip<Row> strip{cells, cells, kColumns, rows};
    Row recalled{};
    if constexpr (kDelta) strip.recall(tokens_.recall_key(0), recalled);
    for (int index = 0; index < count; ++index) {
      tokens_.prefetch(lesser(index + 2, count - 1), column);
      const Row update = tokens_.update(index, column, recalled);
      Row out{};
      recalled = Row{};
      strip.template advance<kDelta>(tokens_.kept(index, 0), tokens_.key(index), update,
                                     tokens_.query(index), out,
                                     tokens_.recall_key(lesser(index + 1, count - 1)), &recalled);
      tokens_.write_output(index, column, out);
      const int32_t slot = task_.write_slots[first + index];
      for (int row = 0; slot != kNoSlot && row < rows; ++row) {
        Row::read(cells + row * kColumns).write(stored_row(slot, row), columns);
      }
    }
  }

  const ScanProblem& problem_;
  const RecurrentTask& task_;
  const int head_floats_;
  const int width_;  // the value size, rounded up to whole strips
  const int first_column_;
  const int end_column_;
  float* const update_;
  float* const sums_;
  float* const strips_;
  Tokens tokens_;
};

template <typename T, bool kDelta, bool kByRow = false>
void scan(const ScanProblem& problem, const RecurrentTask& task) {
  // With two vectors, each sum's next FMA is due just as the last one ends, so any delay stalls the
  // loop. A prompt therefore takes strips of four, if the threads' shares of the columns allow.
  if constexpr (kLanes == 16 && kDelta) {
    if (task.end_token - task.first_token > kLanes &&
        problem.value_size % (4 * kLanes * task.shares) == 0) {
      return HeadScan<T, kDelta, kByRow, 4>(problem, task).run();
    }
  }
  HeadScan<T, kDelta, kByRow, kStripVectors<kDelta>>(problem, task).run();
}

}  // namespace backend_plugin::ISA
