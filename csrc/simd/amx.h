// AVX-512 with Intel's matrix unit, as on Xeons from Sapphire Rapids on. csrc/amx/ uses the unit.
#pragma once

#include "simd/avx512_bf16.h"
#include "simd/avx512_vnni.h"

#define SIMD_HAS_MATRIX_UNIT
