// Stands in for AMX, by the definitions in Intel's Software Developer's Manual. It aborts wherever
// the CPU would fault: on tiles that are not configured, or whose shapes do not fit each other.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <cstring>

namespace emulated {

struct TileRegister {
  int rows;
  int row_bytes;
  unsigned char bytes[16][64];

  template <typename T>
  T get(int row, int index) const {
    T value;
    std::memcpy(&value, bytes[row] + index * sizeof value, sizeof value);
    return value;
  }
};

inline thread_local TileRegister tiles[8];

inline void fault_unless(bool condition) {
  if (!condition) std::abort();
}

inline TileRegister& configured(int number) {
  fault_unless(tiles[number].rows > 0);
  return tiles[number];
}

inline void release() { std::memset(tiles, 0, sizeof tiles); }

[[gnu::noinline]] inline void configure(const void* address) {
  const auto* config = static_cast<const unsigned char*>(address);
  fault_unless(config[0] == 1);
  for (int at = 1; at < 64; ++at) {
    const bool is_reserved = at < 16 || (at >= 32 && at < 48) || at >= 56;
    fault_unless(!is_reserved || config[at] == 0);
  }
  release();
  for (int number = 0; number < 8; ++number) {
    TileRegister& tile = tiles[number];
    tile.rows = config[48 + number];
    tile.row_bytes = config[16 + 2 * number] | config[17 + 2 * number] << 8;
    fault_unless(tile.rows <= 16 && tile.row_bytes <= 64 && !tile.rows == !tile.row_bytes);
  }
}

[[gnu::noinline]] inline void load(int number, const void* base, int64_t stride) {
  TileRegister& tile = configured(number);
  fault_unless(tile.row_bytes % 4 == 0);
  for (int row = 0; row < tile.rows; ++row) {
    std::memcpy(tile.bytes[row], static_cast<const char*>(base) + row * stride, tile.row_bytes);
  }
}

[[gnu::noinline]] inline void store(int number, void* base, int64_t stride) {
  const TileRegister& tile = configured(number);
  for (int row = 0; row < tile.rows; ++row) {
    std::memcpy(static_cast<char*>(base) + row * stride, tile.bytes[row], tile.row_bytes);
  }
}

// Sets each element of the first tile to element(that element, a, its row, b, its column).
template <typename Sum, typename Element>
void multiply(int sums, int first, int second, const Element& element) {
  TileRegister &c = configured(sums), &a = configured(first), &b = configured(second);
  fault_unless(sums != first && sums != second && first != second);
  fault_unless(c.rows == a.rows && c.row_bytes == b.row_bytes && a.row_bytes == 4 * b.rows);
  for (int row = 0; row < c.rows; ++row) {
    for (int column = 0; column < c.row_bytes / 4; ++column) {
      const Sum sum = element(c.get<Sum>(row, column), a, row, b, column);
      std::memcpy(c.bytes[row] + column * sizeof sum, &sum, sizeof sum);
    }
  }
}

// The even and the odd elements have sums of their own, which start from zero.
INTRINSIC void tdpbf16ps(int sums, int first, int second) {
  multiply<float>(sums, first, second, [](float sum, auto& a, int row, auto& b, int column) {
    float parts[2] = {};
    for (int at = 0; at < 2 * b.rows; ++at) {
      parts[at % 2] = add_product(parts[at % 2], a.template get<uint16_t>(row, at),
                                  b.template get<uint16_t>(at / 2, 2 * column + at % 2));
    }
    return flush(flush(sum) + flush(parts[0] + parts[1]));
  });
}

INTRINSIC void tdpbsud(int sums, int first, int second) {
  multiply<uint32_t>(sums, first, second, [](uint32_t sum, auto& a, int row, auto& b, int column) {
    for (int at = 0; at < 4 * b.rows; ++at) {
      sum += static_cast<int8_t>(a.bytes[row][at]) * b.bytes[at / 4][4 * column + at % 4];
    }
    return sum;
  });
}

}  // namespace emulated

#define AMX_CONFIGURE(config) emulated::configure(config)
#define AMX_RELEASE() emulated::release()
#define AMX_ZERO(tile) std::memset(emulated::configured(tile).bytes, 0, 1024)
#define AMX_LOAD(tile, base, stride) emulated::load(tile, base, stride)
#define AMX_STORE(tile, base, stride) emulated::store(tile, base, stride)
#define AMX_MULTIPLY(name, sums, rows, panel) emulated::name(sums, rows, panel)
