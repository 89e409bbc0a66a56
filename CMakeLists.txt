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

add_compile_options(-Wall -Wextra)
include_directories(csrc)

# The ops, free of torch. A binding adds the thread pool.
file(GLOB op_sources CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} csrc/*/*.cpp)
list(FILTER op_sources EXCLUDE REGEX "^csrc/(bindings|dispatch|replay)/")
add_library(ops STATIC ${op_sources})

# Compiles a table of kernels, `kernel` or `integer`, for one instruction set, with the compiler
# flags that follow its name.
# Only an explicit fma() may fuse: a compiler that fused one copy of a loop and not another would
# make results depend on the batch.
function(add_kernels target table isa)
  set(csrc ${backend_plugin_SOURCE_DIR}/csrc)
  add_library(${target} OBJECT ${csrc}/dispatch/${table}_table.cpp)
  target_include_directories(${target} PRIVATE ${csrc})
  target_compile_definitions(${target} PRIVATE ISA=${isa} ISA_HEADER="simd/${isa}.h")
  # On Arm, GCC reorders instructions before it assigns registers, and then spills a tile's sums.
  target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
  # GCC 12 warns about the undefined operands inside its own intrinsics.
  target_compile_options(${target} PRIVATE -ffp-contract=off -fno-math-errno ${ARGN}
    -Wno-uninitialized $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
endfunction()

# All of them, and the choice among them. csrc/dispatch/isa.cpp lists the same names.
add_library(dispatch STATIC csrc/dispatch/isa.cpp)
function(add_isa isa tables)
  foreach(table ${tables})
    add_kernels(${table}_${isa} ${table} ${isa} ${ARGN})
    target_sources(dispatch PRIVATE $<TARGET_OBJECTS:${table}_${isa}>)
  endforeach()
endfunction()

add_isa(portable "kernel;integer")
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_isa(avx2 "kernel;integer" ${avx2})
  add_isa(avx_vnni integer ${avx2} -mavxvnni)
  add_isa(avx512 kernel ${avx512})
  add_isa(avx512_vnni integer ${avx512} -mavx512vnni)
  add_isa(avx512_bf16 kernel ${avx512} -mavx512bf16)
  add_isa(amx "kernel;integer" ${avx512} -mavx512vnni -mavx512bf16)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_isa(neon "kernel;integer")
  add_isa(neon_dot integer -march=armv8.2-a+dotprod)
  add_isa(neon_bf16 "kernel;integer" -march=armv8.2-a+dotprod+i8mm+bf16)
endif()

add_library(torch_stub SHARED csrc/bindings/torch_stub.cpp)
set_target_properties(torch_stub PROPERTIES OUTPUT_NAME torch_cpu)

add_library(extension MODULE csrc/bindings/torch_library.cpp csrc/replay/replay.cpp)
target_link_libraries(extension PRIVATE ops dispatch -Wl,--no-as-needed torch_stub)
# Without an rpath the stub can never be loaded in place of torch.
set_target_properties(extension PROPERTIES
  PREFIX "" OUTPUT_NAME _ops SUFFIX .so SKIP_BUILD_RPATH ON)
