// Flash attention without a cache or a causal mask, for some queries of one head.
//
// The kernel computes the transposes of the usual products, so that each query has a lane:
//
//   scores[key][query]    = keys[key][:] . queries[:][query]
//   sums[column][query]  += values[:][column] . weights[:][query]
//
// The softmax then runs down the keys, lane by lane, with no reduction across a vector. That
// matters for encoders, whose heads and sequences are often so short that such reductions would
// cost more than the products. A pass is the queries that fill a register tile. The keys come in
// tiles, which start at fixed places in the sequence, so nothing outside the sequence changes a
// result's bits.
#pragma once

#include "common/scratch.h"
#include "encoder/problem.h"
#include "linear/strip.h"
#include "simd/math.h"
#include "simd/tile.h"
#include "simd/transpose.h"

namespace backend_plugin::ISA {

template <typename T>
class EncoderAttention {
  // Every operand is staged as this: bfloat16 where the CPU multiplies that, and otherwise float32.
  using Element = typename Dot<T>::RowElement;
  static constexpr int kPack = Dot<Element>::kPack;
  static constexpr int kPassQueries = kTileVectors * kLanes;
  static constexpr int kRows = lesser(kMaxGroupRows, kSumRegisters / kTileVectors);
  // With AVX-512, a pass's scores for this many keys take 18 KiB, and so stay in the L1 cache.
  static constexpr int kTileKeys = 72;
  // The score of a hidden key. It is finite, because two of them may be subtracted.
  static constexpr float kHidden = -1e30f;
  static_assert(kEncoderQueryGrain % kPassQueries == 0 && kTileKeys % kPack == 0);

  // One line of a transposed operand: a word, which is kPack elements, for each query of a pass.
  using Line = Vec[kTileVectors];

  // What a pass keeps from one tile of keys to the next.
  struct Pass {
    Line* queries;  // [head_size / kPack]
    Line* sums;     // [value_size], of the weighted values
    Vec* weight;    // the total, which is scaled like the sums
    Vec* highest;   // of the scores so far, in base 2
  };

 public:
  EncoderAttention(const EncoderProblem& problem, const EncoderTask& task)
      : problem_(problem),
        task_(task),
        key_size_(round_up(problem.head_size, kLanes * kPack)),
        value_size_(round_up(problem.value_size, kLanes)),
        pass_lines_(key_size_ / kPack + value_size_ + 2) {
    const size_t lines = kTileKeys + size_t{1} * ceil_div(task.queries, kPassQueries) * pass_lines_;
    const size_t elements = size_t{1} * kTileKeys * (key_size_ + value_size_);
    scores_ = static_cast<Line*>(
        thread_scratch(Scratch::kKernel, lines * sizeof(Line) + elements * sizeof(Element)));
    keys_ = reinterpret_cast<Element*>(scores_ + lines);
    values_ = keys_ + kTileKeys * key_size_;
  }

  void run() {
    const int end_query = task_.first_query + task_.queries, end = end_of_keys(end_query);
    const int first_tile = first_key(task_.first_query) / kTileKeys * kTileKeys;
    fetch(problem_.query, task_.head, problem_.head_size, task_.first_query, end_query);
    fetch_tile(first_tile);
    for_each_pass([&](const Pass& pass, int first, int count) { begin(pass, first, count); });
    for (int tile = first_tile; tile < end; tile += kTileKeys) {
      const int keys = lesser(kTileKeys, task_.length - tile);
      stage_tile(tile, keys);
      if (tile + kTileKeys < end) {
        fetch_tile(tile + kTileKeys);
      } else {
        fetch(problem_.out, task_.head, problem_.value_size, task_.first_query, end_query);
      }
      for_each_pass([&](const Pass& pass, int first, int count) {
        const int from = greater(0, first_key(first) - tile) / kPack * kPack;
        const int to = lesser(keys, end_of_keys(first + count) - tile);
        if (from >= to) return;
        with_constant<kTileVectors>(ceil_div(count, kLanes), [&](auto vectors) {
          attend_tile<decltype(vectors)::value>(pass, first - tile, from, to);
        });
      });
    }
    for_each_pass([&](const Pass& pass, int first, int count) { finish(pass, first, count); });
  }

 private:
  int first_key(int query) const { return greater(0, query - problem_.window + 1); }
  int end_of_keys(int end_query) const {
    return lesser(task_.length, end_query - 1 + problem_.window);
  }

  T* head_of(const HeadTensor& tensor, int token, int head) const {
    return static_cast<T*>(tensor.data) + (task_.first_token + token) * tensor.token_stride +
           head * tensor.head_stride;
  }

  // Successive tokens lie too far apart for the hardware prefetcher to follow them.
  void fetch(const HeadTensor& tensor, int head, int size, int first, int end) const {
    for (int token = first; token < end; ++token)
      fetch_elements(head_of(tensor, token, head), size);
  }

  void fetch_tile(int tile) const {
    const int head = task_.head / problem_.group, end = lesser(tile + kTileKeys, task_.length);
    fetch(problem_.key, head, problem_.head_size, tile, end);
    fetch(problem_.value, head, problem_.value_size, tile, end);
  }

  // Calls body(pass, its first query, its number of queries).
  template <typename Body>
  SIMD_INLINE void for_each_pass(const Body& body) const {
    Line* lines = scores_ + kTileKeys;
    for (int done = 0; done < task_.queries; done += kPassQueries, lines += pass_lines_) {
      const Pass pass{lines + 2, lines + 2 + key_size_ / kPack, lines[0], lines[1]};
      body(pass, task_.first_query + done, lesser(kPassQueries, task_.queries - done));
    }
  }

  // Loads one vector of Elements, of which those from `count` on are zero.
  SIMD_INLINE static Words load_elements(const T* source, int count) {
    if constexpr (kPack == 1) return (Words)load(source, lesser(count, kLanes));
    if (count >= kLanes * kPack) return load_bits<Words>(source);
    Words padded{};
    __builtin_memcpy(&padded, source, count * sizeof(T));
    return padded;
  }

  // Transposes the pass's queries, and clears its state. Spare lanes repeat the last query.
  [[gnu::noinline, gnu::flatten]] void begin(const Pass& pass, int first, int count) const {
    for (int vector = 0; vector * kLanes < count; ++vector) {
      for (int at = 0; at < key_size_; at += kLanes * kPack) {
        Words square[kLanes];
        SIMD_UNROLL for (int lane = 0; lane < kLanes; ++lane) {
          const int token = first + lesser(vector * kLanes + lane, count - 1);
          square[lane] = load_elements(head_of(problem_.query, token, task_.head) + at,
                                       problem_.head_size - at);
        }
        transpose<1>(square);
        SIMD_UNROLL for (int word = 0; word < kLanes; ++word) {
          pass.queries[at / kPack + word][vector] = (Vec)square[word];
        }
      }
      for (int column = 0; column < value_size_; ++column) pass.sums[column][vector] = Vec{};
      pass.weight[vector] = Vec{};
      pass.highest[vector] = splat(kHidden);
    }
  }

  // Copies keys as [key][key_size], and values as [key / kPack][value_size][kPack].
  [[gnu::noinline, gnu::flatten]] void stage_tile(int tile, int keys) const {
    const int head = task_.head / problem_.group;
    for (int key = 0; key < keys; ++key) {
      const T* source = head_of(problem_.key, tile + key, head);
      for (int at = 0; at < key_size_; at += kLanes * kPack) {
        store_bits(keys_ + key * key_size_ + at,
                   load_elements(source + at, problem_.head_size - at));
      }
    }
    for (int key = 0; key < keys; key += kPack) {
      const T* source = head_of(problem_.value, tile + key, head);
      for_each_vector(problem_.value_size, [&](int64_t at, int count) {
        Words words = (Words)load(source + at, count);
        if constexpr (kPack == 2) {
          words >>= 16;
          if (key + 1 < keys)
            words |= (Words)load(source + problem_.value.token_stride + at, count);
        }
        store_bits(values_ + key * value_size_ + at * kPack, words);
      });
    }
  }

  // Adds the keys from `from` to `to`. They and the pass's `first` query count from the tile's
  // start.
  template <int kVectors>
  [[gnu::noinline, gnu::flatten]] void attend_tile(const Pass& pass, int first, int from,
                                                   int to) const {
    for_each_group(to - from, kRows, [&](int key, int count) {
      with_constant<kRows>(
          count, [&](auto rows) { score<decltype(rows)::value, kVectors>(pass, from + key); });
    });
    const bool all_visible =
        to - 1 - first < problem_.window && first + kPassQueries - 1 - from < problem_.window;
    if (!all_visible) hide_distant<kVectors>(first, from, to);
    Vec rescale[kVectors];
    if (all_visible) {
      weigh<kVectors, false>(pass, from, to, rescale);
    } else {
      weigh<kVectors, true>(pass, from, to, rescale);
    }
    for_each_group(problem_.value_size, kRows, [&](int column, int count) {
      with_constant<kRows>(count, [&](auto rows) {
        add_values<decltype(rows)::value, kVectors>(pass, column, from, to, rescale);
      });
    });
  }

  template <int kKeys, int kVectors>
  SIMD_INLINE void score(const Pass& pass, int first_key) const {
    Tile<Element, kKeys, kVectors> product;
    const Element *key = keys_ + first_key * key_size_, *end = key + problem_.head_size;
    const Line* queries = pass.queries;
    do {
      product.step(key, key_size_, [&](int vector) { return column_of(*queries, vector); });
    } while (++queries, (key += kPack) < end);
    const float scale = problem_.scale * kLog2E;
    product.for_each([&](int row, int vector) {
      scores_[first_key + row][vector] = product.sums[row][vector] * scale;
    });
  }

  SIMD_INLINE static auto column_of(const Line& line, int vector) {
    return (typename Dot<Element>::Column)line[vector];
  }

  template <int kVectors>
  SIMD_INLINE void hide_distant(int first, int from, int to) const {
    for (int key = from; key < to; ++key) {
      SIMD_UNROLL for (int vector = 0; vector < kVectors; ++vector) {
        const Ints distance = lane_numbers() + (first + vector * kLanes - key);
        Vec& score = scores_[key][vector];
        score = distance < problem_.window && distance > -problem_.window ? score : splat(kHidden);
      }
    }
  }

  // Overwrites the scores with weights, a line for every kPack keys. Sets `rescale` to the factors
  // that bring the earlier tiles' sums to the same scale.
  template <int kVectors, bool kAnyHidden>
  SIMD_INLINE void weigh(const Pass& pass, int from, int to, Vec (&rescale)[kVectors]) const {
    // The coarse exp2 errs by 1e-4, which is far below the 4e-3 of rounding to bfloat16.
    constexpr bool kCoarse = Dot<T>::kPack == 2;
    Vec highest[kVectors], total[kVectors];
    const auto for_each_vector = [](const auto& body) {
      SIMD_UNROLL for (int vector = 0; vector < kVectors; ++vector) body(vector);
    };
    for_each_vector([&](int vector) { highest[vector] = pass.highest[vector]; });
    for (int key = from; key < to; ++key) {
      for_each_vector(
          [&](int vector) { highest[vector] = max(scores_[key][vector], highest[vector]); });
    }
    for_each_vector([&](int vector) {
      rescale[vector] = exp2(pass.highest[vector] - highest[vector]);
      total[vector] = pass.weight[vector] * rescale[vector];
      pass.highest[vector] = highest[vector];
    });
    const auto weight_of = [&](int key, int vector) {
      const Vec score = scores_[key][vector], weight = exp2<kCoarse>(score - highest[vector]);
      if constexpr (kAnyHidden) return score == kHidden ? Vec{} : weight;
      return weight;
    };
    for (int key = from; key < to; key += kPack) {
      for_each_vector([&](int vector) {
        Vec weights = weight_of(key, vector);
        if constexpr (kPack == 2) {
          // The total is of the weights as rounded, so that the rounding cancels in the division.
          constexpr Element kOnes[] = {{0x3f80}, {0x3f80}};
          weights = (Vec)to_lane_pairs(weights, key + 1 < to ? weight_of(key + 1, vector) : Vec{});
          total[vector] = Dot<Element>::add(kOnes, (Words)weights, total[vector]);
        } else {
          total[vector] += weights;
        }
        scores_[key / kPack][vector] = weights;
      });
    }
    for_each_vector([&](int vector) { pass.weight[vector] = total[vector]; });
  }

  // Rounds weights to bfloat16, and pairs them lane by lane.
  SIMD_INLINE static Words to_lane_pairs(Vec low, Vec high) {
    return ((Words)low + 0x8000) >> 16 | (((Words)high + 0x8000) & 0xffff0000);
  }

  template <int kColumns, int kVectors>
  SIMD_INLINE void add_values(const Pass& pass, int column, int from, int to,
                              const Vec (&rescale)[kVectors]) const {
    Tile<Element, kColumns, kVectors> product;
    const Element* values = values_ + from * value_size_ + column * kPack;
    const Line *weights = scores_ + from / kPack, *end = scores_ + ceil_div(to, kPack);
    do {
      product.step(values, kPack, [&](int vector) { return column_of(*weights, vector); });
    } while (values += value_size_ * kPack, ++weights < end);
    product.for_each([&](int row, int vector) {
      Vec& sum = pass.sums[column + row][vector];
      sum = fma(sum, rescale[vector], product.sums[row][vector]);
    });
  }

  [[gnu::noinline, gnu::flatten]] void finish(const Pass& pass, int first, int count) const {
    for (int vector = 0; vector * kLanes < count; ++vector) {
      const Vec inverse = 1.0f / pass.weight[vector];
      for_each_vector(problem_.value_size, [&](int64_t at, int columns) {
        Words square[kLanes];
        SIMD_UNROLL for (int column = 0; column < kLanes; ++column) {
          square[column] = (Words)(pass.sums[at + column][vector] * inverse);
        }
        transpose<1>(square);
        for (int lane = 0; lane < lesser(kLanes, count - vector * kLanes); ++lane) {
          T* out = head_of(problem_.out, first + vector * kLanes + lane, task_.head);
          store(out + at, (Vec)square[lane], columns);
        }
      });
    }
  }

  const EncoderProblem& problem_;
  const EncoderTask& task_;
  const int key_size_;    // the head size, padded to whole vectors
  const int value_size_;  // the same
  const int pass_lines_;
  Line* scores_;  // [kTileKeys], followed by the passes
  Element* keys_;
  Element* values_;
};

template <typename T>
void attend_encoder(const EncoderProblem& problem, const EncoderTask& task) {
  EncoderAttention<T>(problem, task).run();
}

}  // namespace backend_plugin::ISA
