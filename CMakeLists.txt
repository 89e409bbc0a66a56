cmake_minimum_required(VERSION 3.18)
project(backend_plugin LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

# Only an explicit fma() may fuse: a compiler that fused one copy of a loop and not another would
# make results depend on the batch.
add_compile_options(-Wall -Wextra -ffp-contract=off -fno-math-errno)
include_directories(csrc)

# The ops, free of torch. A binding adds the thread pool.
add_library(ops STATIC
  csrc/activation/op.cpp
  csrc/attention/op.cpp
  csrc/attention/schedule.cpp
  csrc/common/scratch.cpp
  csrc/common/tensor.cpp
  csrc/dispatch/isa.cpp
  csrc/kv_cache/layout.cpp
  csrc/kv_cache/op.cpp
  csrc/norm/op.cpp
  csrc/rope/op.cpp
)

# Compiles the kernels for one instruction set. csrc/dispatch/isa.cpp lists the same names.
function(add_isa name)
  add_library(kernels_${name} OBJECT csrc/dispatch/kernel_table.cpp)
  target_compile_definitions(kernels_${name} PRIVATE ISA=${name} ISA_HEADER="simd/${name}.h")
  # GCC 12 warns about the undefined operands inside its own intrinsics.
  target_compile_options(kernels_${name} PRIVATE ${ARGN} -Wno-uninitialized
    $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
  target_sources(ops PRIVATE $<TARGET_OBJECTS:kernels_${name}>)
endfunction()

add_isa(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_isa(avx2 ${avx2})
  add_isa(avx512 ${avx512})
  add_isa(avx512_bf16 ${avx512} -mavx512bf16)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_isa(neon)
endif()

add_library(torch_stub SHARED csrc/bindings/torch_stub.cpp)
set_target_properties(torch_stub PROPERTIES OUTPUT_NAME torch_cpu)

add_library(extension MODULE csrc/bindings/torch_library.cpp)
target_link_libraries(extension PRIVATE ops -Wl,--no-as-needed torch_stub)
# Without an rpath the stub can never be loaded in place of torch.
set_target_properties(extension PROPERTIES
  PREFIX "" OUTPUT_NAME _ops SUFFIX .so SKIP_BUILD_RPATH ON)
