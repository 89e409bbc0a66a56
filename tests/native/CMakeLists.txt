# Programs that run the ops without torch, for sanitizers and emulators.
cmake_minimum_required(VERSION 3.18)
project(op_runners LANGUAGES CXX)
set(CMAKE_CXX_STANDARD 17)
find_package(Threads REQUIRED)

add_subdirectory(../.. plugin EXCLUDE_FROM_ALL)
include_directories(../../csrc)
add_library(runner OBJECT op_runner.cpp)

add_executable(run_best EXCLUDE_FROM_ALL)
target_link_libraries(run_best runner ops dispatch Threads::Threads)

function(add_runner isa integer_isa)
  add_kernels(only_${isa} kernel ${isa} ${ARGN})
  add_kernels(integers_of_${isa} integer ${integer_isa} ${ARGN})
  add_executable(run_${isa} EXCLUDE_FROM_ALL one_isa.cpp)
  target_compile_definitions(run_${isa} PRIVATE ISA=${isa} INTEGER_ISA=${integer_isa})
  target_link_libraries(run_${isa} runner only_${isa} integers_of_${isa} ops Threads::Threads)
endfunction()

add_runner(portable portable)
add_runner(avx2 avx2 -mavx2 -mfma -mf16c)
# No emulator in the distributions runs AVX-512, so these two meet a stand-in <immintrin.h>.
set(emulated -I${CMAKE_CURRENT_SOURCE_DIR}/emulated_avx512 -Wno-psabi)
add_runner(avx512 portable ${emulated})
add_runner(avx512_bf16 avx512_vnni ${emulated})
