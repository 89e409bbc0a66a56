// AMX's eight tile registers, each of up to 16 rows of 64 bytes.
//
// A product takes rows of activations, [row][k-step], and a piece of a panel as we store it anyway,
// [k-step][16 outputs]. For bfloat16 it adds its terms in another order than a dot instruction
// does, so a kernel must use it for every number of rows, on k-steps that are aligned to 16.
#pragma once

#include "simd/vec.h"

namespace backend_plugin::ISA {

constexpr int kMatrixRows = 16, kMatrixRowBytes = 64;
// The bfloat16 inputs in a tile's row.
constexpr int kMatrixDepth = 32;

#ifdef SIMD_HAS_MATRIX_UNIT
constexpr bool kHasMatrixUnit = true;
#else
constexpr bool kHasMatrixUnit = false;
#endif

// The compilers' intrinsics take no template argument for a tile, and do not declare the memory
// that they read. The tests define these macros themselves, to run an emulation.
#ifndef SIMD_HAS_MATRIX_UNIT
// Other instruction sets compile this code, but never reach it.
#define AMX_CONFIGURE(config) (void)(config)
#define AMX_RELEASE()
#define AMX_ZERO(tile)
#define AMX_LOAD(tile, base, stride) (void)(base), (void)(stride)
#define AMX_STORE(tile, base, stride) (void)(base), (void)(stride)
#define AMX_MULTIPLY(name, sums, rows, panel)
#elif !defined(AMX_LOAD)
#define AMX_CONFIGURE(config) asm volatile("ldtilecfg (%0)" ::"r"(config) : "memory")
#define AMX_RELEASE() asm volatile("tilerelease")
#define AMX_ZERO(tile) asm volatile("tilezero %%tmm%c0" ::"i"(tile))
#define AMX_LOAD(tile, base, stride) \
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(base), "r"(stride), "i"(tile) : "memory")
#define AMX_STORE(tile, base, stride) \
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(base), "r"(stride), "i"(tile) : "memory")
#define AMX_MULTIPLY(name, sums, rows, panel) \
  asm volatile(#name " %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(sums), "i"(rows), "i"(panel))
#endif

template <int kNumber>
struct Matrix {
  SIMD_INLINE static void zero() { AMX_ZERO(kNumber); }
  SIMD_INLINE static void load(const void* base, int64_t stride) {
    AMX_LOAD(kNumber, base, stride);
  }
  SIMD_INLINE static void store(void* base, int64_t stride) { AMX_STORE(kNumber, base, stride); }

  template <int kRows, int kPanel>
  SIMD_INLINE static void add_bfloat16(Matrix<kRows>, Matrix<kPanel>) {
    AMX_MULTIPLY(tdpbf16ps, kNumber, kRows, kPanel);
  }
  // The rows' bytes are signed, and the panel's are not.
  template <int kRows, int kPanel>
  SIMD_INLINE static void add_bytes(Matrix<kRows>, Matrix<kPanel>) {
    AMX_MULTIPLY(tdpbsud, kNumber, kRows, kPanel);
  }
};

// Gives this thread's tiles their shapes, for as long as it exists. Tiles 0 to 3 hold sums. Tiles 4
// and 5 hold rows, and tiles 6 and 7 the pieces of panels that those are multiplied with. The
// arguments are the k-steps of 4 and 6, and of 5 and 7.
class MatrixUnit {
 public:
  SIMD_INLINE MatrixUnit(int steps, int other_steps) {
    struct alignas(64) {
      uint8_t palette = 1, reserved[15] = {};
      uint16_t row_bytes[16] = {};
      uint8_t rows[16] = {};
    } config;
    for (int tile = 0; tile < 8; ++tile) {
      const int own = tile % 2 ? other_steps : steps;
      config.row_bytes[tile] = tile == 4 || tile == 5 ? 4 * own : kMatrixRowBytes;
      config.rows[tile] = tile >= 6 ? own : kMatrixRows;
    }
    AMX_CONFIGURE(&config);
  }
  MatrixUnit(const MatrixUnit&) = delete;

  // While the tiles are in use, the kernel must save their 8 KiB at every switch of threads.
  SIMD_INLINE ~MatrixUnit() { AMX_RELEASE(); }
};

}  // namespace backend_plugin::ISA
