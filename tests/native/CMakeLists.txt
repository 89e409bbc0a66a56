# Programs that run the ops without torch, for sanitizers and emulators.
cmake_minimum_required(VERSION 3.18)
project(op_runners LANGUAGES CXX)
set(CMAKE_CXX_STANDARD 17)
find_package(Threads REQUIRED)

add_subdirectory(../.. plugin EXCLUDE_FROM_ALL)
include_directories(../../csrc)
add_library(runner OBJECT op_runner.cpp)

# The program run_NAME has the floating-point kernels of `isa`, and the integer ones of `integer_isa`.
function(add_runner name isa integer_isa)
  add_kernels(floats_of_${name} kernel ${isa} ${ARGN})
  add_kernels(integers_of_${name} integer ${integer_isa} ${ARGN})
  add_executable(run_${name} EXCLUDE_FROM_ALL one_isa.cpp)
  target_compile_definitions(run_${name} PRIVATE ISA=${isa} INTEGER_ISA=${integer_isa})
  target_link_libraries(run_${name} runner floats_of_${name} integers_of_${name} ops Threads::Threads)
endfunction()

add_runner(portable portable portable)
add_runner(neon neon neon)
add_runner(neon_dot neon neon_dot -march=armv8.2-a+dotprod)
add_runner(neon_bf16 neon_bf16 neon_bf16 -march=armv8.2-a+dotprod+i8mm+bf16)
add_runner(avx2 avx2 avx2 -mavx2 -mfma -mf16c)
# No emulator in the distributions runs AVX-512 or AMX, so these meet a stand-in <immintrin.h>.
set(emulated -I${CMAKE_CURRENT_SOURCE_DIR}/emulated_avx512 -Wno-psabi)
add_runner(avx512 avx512 portable ${emulated})
add_runner(avx512_bf16 avx512_bf16 avx512_vnni ${emulated})
add_runner(amx amx amx ${emulated})
