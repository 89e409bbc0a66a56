// The GEMM micro-kernel for floating-point weights: one row group times one strip, over one chunk
// of K.
#pragma once

#include "linear/strip.h"
#include "simd/squares.h"
#include "simd/tile.h"

namespace backend_plugin::ISA {

constexpr int kGroupRows = lesser(kMaxGroupRows, kSumRegisters / kPanelVectors);

// A chunk is 1 KiB of each row, so a row group's share of 6 KiB stays in the L1 cache. Staged rows
// are this constant distance apart, which lets one register address all of them.
template <typename T>
constexpr int kChunkInputs = 1024 / sizeof(typename Dot<T>::RowElement);

// Adds the products of `depth` more inputs to sums[row][panel][16]. If `fresh`, the sums start from
// zero.
template <typename T, int kRows, int kPanels>
[[gnu::noinline, gnu::flatten]] void multiply_chunk(float* sums, bool fresh,
                                                    const typename Dot<T>::RowElement* rows,
                                                    const Strip& strip, int depth,
                                                    const Lookahead& ahead) {
  constexpr int kPack = Dot<T>::kPack, kVectors = kPanels * kPanelVectors;
  const auto sum_at = [&](int row, int vector) {
    return sums + (row * kVectors + vector) * kLanes;
  };
  Tile<T, kRows, kVectors> tile;
  if (!fresh) {
    tile.for_each([&](int row, int vector) { tile.sums[row][vector] = load(sum_at(row, vector)); });
  }
  const Strip own = strip, next = ahead.strip;
  const int64_t fetch_step = ahead.step;
  const auto* end = rows + depth;
  int64_t fetched = ahead.offset, at = 0;
  do {
    SIMD_UNROLL for (int panel = 0; panel < kPanels; ++panel) {
      fetch_into_l2(next.panels[panel] + fetched);
    }
    tile.step(rows, kChunkInputs<T>, [&](int vector) {
      const T* panel = reinterpret_cast<const T*>(own.panels[vector / kPanelVectors]);
      return Dot<T>::load_column(panel + at + vector % kPanelVectors * kLanes * kPack);
    });
    at += kPanelOutputs * kPack;
    fetched += fetch_step;
  } while ((rows += kPack) < end);
  tile.for_each([&](int row, int vector) { store(sum_at(row, vector), tile.sums[row][vector]); });
}

// Copies one chunk of a panel of bfloat16 into the order that multiply_chunk_in_squares reads. It
// adds a k-step of zeros if their number is odd.
SIMD_INLINE void alternate_chunk(char* target, const char* source, int depth) {
  constexpr int kLineBytes = kPanelVectors * sizeof(Words);
  for (int input = 0; input < depth;
       input += 4, source += 2 * kLineBytes, target += 2 * kLineBytes) {
    SIMD_UNROLL for (int at = 0; at < kLineBytes; at += sizeof(Words)) {
      const Words second = input + 2 < depth ? load_bits<Words>(source + kLineBytes + at) : Words{};
      const auto squares = Halved<Words>{load_bits<Words>(source + at), second}.alternated();
      store_bits(target + at, squares.first);
      store_bits(target + kLineBytes + at, squares.second);
    }
  }
}

// multiply_chunk for one such panel. With an odd number of rows, it computes the last one twice.
template <int kRows>
[[gnu::noinline, gnu::flatten]] void multiply_chunk_in_squares(float* sums, bool fresh,
                                                               const BFloat16* rows,
                                                               const char* panel, int depth,
                                                               const Lookahead& ahead) {
  const auto sum_at = [&](int row, int vector) {
    return sums + lesser(row, kRows - 1) * kPanelOutputs + vector * kLanes;
  };
  SquareTile<Vec, ceil_div(kRows, 2), kPanelVectors> tile(
      [&](int row, int vector) { return fresh ? Vec{} : load(sum_at(row, vector)); });
  const char* fetched = ahead.strip.panels[0] + ahead.offset;
  const int64_t fetch_step = 2 * ahead.step;
  for (const BFloat16* end = rows + depth; rows < end; rows += 4, fetched += fetch_step) {
    fetch_into_l2(fetched);
    tile.step([&](int row) { return rows + lesser(row, kRows - 1) * kChunkInputs<BFloat16>; },
              panel);
    panel += 4 * kPanelOutputs * sizeof(BFloat16);
  }
  tile.finish([&](int row, int vector, Vec sum) { store(sum_at(row, vector), sum); });
}

// Converts one chunk of a panel into the layout of a panel of Dot<T>::RowElement.
template <typename T>
SIMD_INLINE void widen_chunk(float* target, const T* source, int depth) {
  constexpr int kPack = Dot<T>::kPack, kParts = Dot<T>::kParts;
  for (int at = 0; at < depth * kPanelOutputs;
       at += kPack * kPanelOutputs, target += kParts * kPanelOutputs) {
    SIMD_UNROLL for (int lane = 0; lane < kPanelOutputs; lane += kLanes) {
      const auto column = Dot<T>::load_column(source + at + lane * kPack);
      SIMD_UNROLL for (int part = 0; part < kParts; ++part) {
        store_bits(target + part * kPanelOutputs + lane, Dot<T>::part(column, part));
      }
    }
  }
}

}  // namespace backend_plugin::ISA
