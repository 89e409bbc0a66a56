// One thread's share of a GEMM on floating-point weights: a block of rows times a range of panels.
//
// The K dimension is cut into chunks, and a slab is a run of chunks whose activations fit in the L2
// cache together. The loops nest as follows:
//
//   for each slab
//     for each strip         the panels that the micro-kernel takes side by side
//       for each chunk       prefetch the next chunk's weights meanwhile
//         for each row group   run the micro-kernel
//
// The first strip also copies the activations into contiguous memory, a row group at a time, so
// that the next group's cache misses overlap with the arithmetic.
//
// Each weight is therefore read from memory once per block, and from a cache after that.
#pragma once

#include "amx/linear.h"
#include "common/scratch.h"
#include "compact/kernel.h"
#include "float8/stream.h"
#include "linear/tile.h"

namespace backend_plugin::ISA {

// The activations are T. `Stored` is the type of the weights, which is T or a Float8.
template <typename T, typename Stored, int kPanels>
class BlockProduct {
  using RowElement = typename Dot<T>::RowElement;
  // Each chunk of a weight of 8-bit floats is one group, and starts with its scales.
  static constexpr bool kScaled = sizeof(Stored) == 1;
  static constexpr int kChunk = kChunkInputs<T>, kStripOutputs = kPanels * kPanelOutputs;
  static constexpr int kMostRows = lesser(kGroupRows, kSumRegisters / kPanelVectors / kPanels);
  // Without bfloat16 instructions, the micro-kernel converts 16-bit weights to float32 for every
  // row group. From this many rows, which are eight groups, it pays to convert each chunk once
  // instead. For 8-bit weights, which take longer to convert, it pays from two groups.
  static constexpr int kRowsToWiden = kScaled ? kGroupRows + 1 : 48;
  static constexpr bool kCanWiden =
      sizeof(Stored) < sizeof(RowElement) && kPanels == strip_panels(kSumRegisters, kGroupRows);
  // Matrix instructions take several k-steps at once, so rows are padded to this many inputs.
  static constexpr bool kIsBFloat16 = !kScaled && Dot<Stored>::kPack == 2;
  static constexpr bool kInMatrices = kHasMatrixUnit && kIsBFloat16;
  static constexpr bool kInSquares = kHasSquares && kIsBFloat16 && kPanels == 1;
  static constexpr int kDepthMultiple = kInMatrices ? kMatrixDepth : kInSquares ? 4 : 2;
  // Reordering a chunk for squares pays from two row groups.
  static constexpr int kRowsForSquares = 2 * kGroupRows;

 public:
  BlockProduct(const MatrixShape& shape, const Product& product, int first_panel, int end_panel)
      : shape_(shape),
        product_(product),
        rows_(static_cast<int>(product.rows)),
        strips_(first_panel, end_panel, streaming()),
        groups_(ceil_div(rows_, kInMatrices ? kMatrixGroupRows : kGroupRows)),
        // The chunks are made about equal. A multiple of 16 splits no pair and no compact unit.
        chunk_depth_(kScaled ? shape.float8.group_size
                             : round_up(ceil_div(shape.depth, ceil_div(shape.depth, kChunk)),
                                        greater(16, kDepthMultiple))) {
    const int row_elements = rows_ * kChunk, chunks = ceil_div(shape.depth, chunk_depth_);
    const int fitting = shape.staging_bytes / (rows_ * int{sizeof(RowElement)});
    const int slab_chunks = shape.depth <= fitting ? chunks : greater(1, fitting / chunk_depth_);
    slab_depth_ = slab_chunks * chunk_depth_;
    // With a single slab, each strip is finished before the next starts, so they share their sums.
    const int spare_rows = kInMatrices ? round_up(rows_, kMatrixRows) - rows_ : 0;
    const int strip_sums = (rows_ + spare_rows) * kStripOutputs;
    sums_per_strip_ = slab_chunks < chunks ? strip_sums : 0;
    const size_t sums = size_t{1} * sums_per_strip_ * (strips_.count() - 1) + strip_sums;
    const size_t widened = kCanWiden || kInSquares ? kChunk * kStripOutputs : 0;
    const size_t expanded =
        shape.format == FormatTag::kCompact ? kChunk * kStripOutputs * sizeof(T) : 0;
    const size_t staged = size_t{1} * slab_chunks * row_elements + spare_rows * kChunk;
    sums_ = static_cast<float*>(
        thread_scratch(Scratch::kKernel, (sums + widened) * sizeof(float) + expanded));
    widened_ = sums_ + sums;
    expanded_ = reinterpret_cast<char*>(widened_ + widened);
    staged_ =
        static_cast<RowElement*>(thread_scratch(Scratch::kStaged, staged * sizeof(RowElement)));
  }

  void run() {
    for (int slab = 0; slab < shape_.depth; slab += slab_depth_) {
      const int end = lesser(slab + slab_depth_, shape_.depth);
      for (int strip = 0; strip < strips_.count(); ++strip) {
        if constexpr (kScaled && kPanels == kStreamingPanels) {
          if (streaming()) {
            if (stages_rows(strip)) stage_slab(slab, end);
            stream_groups({strip, slab}, end);
            continue;
          }
        }
        RowElement* rows = staged_;
        for (int input = slab; input < end; input += chunk_depth_, rows += rows_ * kChunk) {
          const Place here{strip, input};
          Place next{strip, input + chunk_depth_};
          if (next.input >= end) next = {strip + 1, slab};
          if (next.strip == strips_.count()) next = end < shape_.depth ? Place{0, end} : here;
          multiply_groups(rows, here, next);
        }
      }
    }
  }

 private:
  // Identifies one chunk of one strip.
  struct Place {
    int strip;
    int input;
  };

  bool streaming() const { return rows_ <= kStreamingRows; }
  // An earlier task's copy of the rows serves only if a single slab holds all their inputs.
  bool stages_rows(int strip) const {
    return strip == 0 && (!product_.is_staged || slab_depth_ < shape_.depth);
  }
  int depth_at(int input) const { return lesser(chunk_depth_, shape_.depth - input); }

  Strip strip_at(Place place) const {
    if constexpr (kScaled) {
      const Float8Layout& layout = shape_.float8;
      const int64_t group = int64_t{place.input / layout.group_size} * layout.group_bytes;
      return strips_.at(place.strip, static_cast<const char*>(product_.weight) + group,
                        layout.panel_bytes);
    }
    if (shape_.format == FormatTag::kCompact) {
      Strip strip{};
      for (int index = 0; index < kPanels; ++index) {
        const int panel = strips_.panel_to_read(place.strip, index);
        strip.panels[index] =
            UnitReader(product_.weight, panel, place.input / kUnitInputs).position();
      }
      return strip;
    }
    constexpr int64_t kInputBytes = kPanelOutputs * sizeof(T);
    return strips_.at(place.strip,
                      static_cast<const char*>(product_.weight) + place.input * kInputBytes,
                      shape_.depth * kInputBytes);
  }

  Strip expand(Place place) const {
    Strip strip{};
    for (int index = 0; index < kPanels; ++index) {
      char* target = expanded_ + index * kChunk * kPanelOutputs * sizeof(T);
      expand_chunk(target, product_.weight, strips_.panel_to_read(place.strip, index), place.input,
                   depth_at(place.input));
      strip.panels[index] = target;
    }
    return strip;
  }

  // Copies some rows' activations, from `input` on, into one chunk of `staged_`. That buffer is
  // laid out as [chunk][row][kChunk].
  [[gnu::noinline, gnu::flatten]] void stage(RowElement* chunk, int input, int first_row,
                                             int end_row) const {
    const int count = lesser(chunk_depth_, shape_.inputs - input);
    // A group of 8-bit floats may be multiplied whole, with its padding.
    const int padded = kScaled ? chunk_depth_ : round_up(count, kDepthMultiple);
    for (int row = first_row; row < end_row; ++row) {
      RowElement* target = chunk + row * kChunk;
      stage_row(target, reinterpret_cast<const T*>(product_.x[row]) + input, count);
      for (int at = count; at < padded; ++at) target[at] = RowElement{};
    }
  }

  void stage_slab(int begin, int end) const {
    RowElement* chunk = staged_;
    for (int input = begin; input < end; input += chunk_depth_, chunk += rows_ * kChunk) {
      stage(chunk, input, 0, rows_);
    }
  }

  // Prefetches the row group that is staged after the one that ends at `row`.
  void fetch_rows_after(int row, int count, int input) const {
    if (row == rows_) row = 0, input += chunk_depth_;
    for (const int end = lesser(row + count, rows_); row < end && input < shape_.inputs; ++row) {
      fetch_elements(reinterpret_cast<const T*>(product_.x[row]) + input,
                     lesser(chunk_depth_, shape_.inputs - input));
    }
  }

  void stream_groups(Place first, int end) {
    float* sums = sums_ + int64_t{first.strip} * sums_per_strip_;
    with_constant<lesser(kStreamingRows, kSumRegisters / kPanelVectors / kPanels)>(
        rows_, [&](auto constant) {
          stream_float8<Stored, decltype(constant)::value, kPanels>(
              sums, first.input == 0, staged_, strip_at(first), end - first.input, chunk_depth_);
        });
    if (end == shape_.depth)
      strips_.template write<T>(shape_, product_, first.strip, sums, 0, rows_);
  }

  void multiply_groups(RowElement* rows, Place here, Place next) {
    Strip strip = shape_.format == FormatTag::kCompact ? expand(here) : strip_at(here);
    if constexpr (kScaled) {
      for (int index = 0; index < kPanels; ++index) strip.panels[index] += kScalesBytes;
    }
    if constexpr (kCanWiden) {
      if (rows_ >= kRowsToWiden) {
        for (int index = 0; index < kPanels; ++index) {
          float* target = widened_ + index * kChunk * kPanelOutputs;
          widen_chunk(target, reinterpret_cast<const Stored*>(strip.panels[index]),
                      depth_at(here.input));
          strip.panels[index] = reinterpret_cast<const char*>(target);
        }
        return multiply_groups_as<RowElement>(rows, strip, here, next);
      }
    }
    if constexpr (kInSquares) {
      if (rows_ >= kRowsForSquares) {
        alternate_chunk(reinterpret_cast<char*>(widened_), strip.panels[0], depth_at(here.input));
        strip.panels[0] = reinterpret_cast<const char*>(widened_);
      }
    }
    multiply_groups_as<Stored>(rows, strip, here, next);
  }

  template <typename Weight>
  void multiply_groups_as(RowElement* rows, const Strip& strip, Place here, Place next) {
    // One more byte in each step lets the prefetches cover a group's scales as well.
    constexpr int kStepBytes = Dot<Stored>::kPack * kPanelOutputs * sizeof(Stored) + kScaled;
    const int depth = depth_at(here.input), steps = depth / Dot<Weight>::kPack;
    // Each row group prefetches an equal share of the next chunk, which keeps memory evenly busy.
    const int share =
        (depth_at(next.input) * kPanelOutputs * sizeof(Stored) + kScaled * kScalesBytes) / groups_;
    const Strip next_strip = strip_at(next);
    Lookahead ahead = streaming() ? Lookahead{strip, kStreamLeadBytes, kStepBytes}
                                  : Lookahead{next_strip, 0, ceil_div(share, steps)};
    float* sums = sums_ + int64_t{here.strip} * sums_per_strip_;
    for_each_row_group([&](int row, int count) {
      if (stages_rows(here.strip)) {
        stage(rows, here.input, row, row + count);
        fetch_rows_after(row + count, count, here.input);
      }
      if (here.input + depth == shape_.depth)
        strips_.template fetch_outputs<T>(product_, here.strip, row, row + count);
      const auto multiply_into = [&](float* target, bool fresh) {
        multiply_group<Weight>(target, fresh, rows + row * kChunk, count, strip, depth, ahead);
      };
      if constexpr (kScaled) {
        alignas(kCacheLineBytes) float unscaled[kMostRows * kStripOutputs];
        multiply_into(unscaled, true);
        add_group<kPanels>(sums + row * kStripOutputs, here.input == 0, unscaled, count,
                           strip_at(here));
      } else {
        multiply_into(sums + row * kStripOutputs, here.input == 0);
      }
      if (here.input + depth == shape_.depth) {
        strips_.template write<T>(shape_, product_, here.strip, sums + row * kStripOutputs, row,
                                  row + count);
      }
      ahead.offset += share;
    });
  }

  template <typename Body>
  SIMD_INLINE void for_each_row_group(const Body& body) const {
    if constexpr (!kInMatrices) return for_each_group(rows_, kGroupRows, body);
    for (int row = 0; row < rows_; row += kMatrixGroupRows) {
      body(row, lesser(kMatrixGroupRows, rows_ - row));
    }
  }

  template <typename Weight>
  SIMD_INLINE void multiply_group(float* sums, bool fresh, const RowElement* rows, int count,
                                  const Strip& strip, int depth, const Lookahead& ahead) const {
    if constexpr (kInMatrices) {
      const auto multiply = count > kMatrixRows ? multiply_matrices<2> : multiply_matrices<1>;
      multiply(sums, fresh, rows, kChunk, strip, depth, ahead);
    } else {
      with_constant<kMostRows>(count, [&](auto constant) {
        constexpr int kRows = decltype(constant)::value;
        if constexpr (kInSquares) {
          if (rows_ >= kRowsForSquares) {
            return multiply_chunk_in_squares<kRows>(sums, fresh, rows, strip.panels[0], depth,
                                                    ahead);
          }
        }
        multiply_chunk<Weight, kRows, kPanels>(sums, fresh, rows, strip, depth, ahead);
      });
    }
  }

  const MatrixShape& shape_;
  const Product& product_;
  const int rows_;
  const Strips<kPanels> strips_;
  const int groups_;
  const int chunk_depth_;
  int slab_depth_;
  int sums_per_strip_;
  float* sums_;
  float* widened_;
  char* expanded_;
  RowElement* staged_;
};

template <typename T>
void multiply_block(const MatrixShape& shape, const Product& product, int first_panel,
                    int end_panel) {
  if constexpr (kHasMatrixUnit && Dot<T>::kPack == 2) {
    if (shape.format != FormatTag::kFloat8) {
      const MatrixUnit unit(kMatrixDepth / 2, kMatrixDepth / 2);
      return BlockProduct<T, T, kMatrixPanels>(shape, product, first_panel, end_panel).run();
    }
  }
  if (shape.format == FormatTag::kCompact && product.rows <= kMaxCompactRows) {
    return multiply_compact(shape, product, first_panel, end_panel);
  }
  with_constant<kGroupRows>(static_cast<int>(product.rows), [&](auto rows) {
    constexpr int kPanels = strip_panels(kSumRegisters, decltype(rows)::value);
    if (shape.format == FormatTag::kFloat8) {
      using Stored = Float8<typename Dot<T>::RowElement>;
      return BlockProduct<T, Stored, kPanels>(shape, product, first_panel, end_panel).run();
    }
    if constexpr (!kHasMatrixUnit || Dot<T>::kPack != 2) {
      BlockProduct<T, T, kPanels>(shape, product, first_panel, end_panel).run();
    }
  });
}

}  // namespace backend_plugin::ISA
