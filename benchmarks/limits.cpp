// Prints this machine's read bandwidth (GB/s) and multiply rate for bfloat16 inputs (GFLOP/s).
// Usage: limits THREADS. Build with -O2 -march=native -pthread.
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

#if defined(__AVX512F__)
#include <immintrin.h>
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));

#ifdef __AVX512BF16__
constexpr int kFlopsPerLane = 4;
Vec multiply_add(Vec sum, Vec x) { return _mm512_dpbf16_ps(sum, (__m512bh)x, (__m512bh)x); }
#else
constexpr int kFlopsPerLane = 2;  // without a bfloat16 instruction, float32 FMA is the limit
Vec multiply_add(Vec sum, Vec x) { return sum * x + x; }
#endif

volatile float sink;

// The median of several runs of body(thread) on all threads.
template <typename Body>
double median_seconds(int threads, const Body& body) {
  double seconds[5];
  for (double& run : seconds) {
    const auto start = std::chrono::steady_clock::now();
    std::vector<std::thread> pool;
    for (int thread = 0; thread < threads; ++thread) pool.emplace_back(body, thread);
    for (std::thread& thread : pool) thread.join();
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    run = taken.count();
  }
  std::sort(std::begin(seconds), std::end(seconds));
  return seconds[std::size(seconds) / 2];
}

// Several streams per thread can keep more reads in flight than one does.
template <int kStreams, bool kFetchAhead = false>
double read_bandwidth(const Words* data, size_t bytes, int threads) {
  const size_t run = bytes / sizeof(Words) / threads / kStreams - 67;  // off the same cache sets
  const double seconds = median_seconds(threads, [&](int thread) {
    const Words* own = data + thread * kStreams * run;
    Words total{};
    for (size_t index = 0; index < run; ++index) {
#pragma GCC unroll 8
      for (int stream = 0; stream < kStreams; ++stream) {
        if (kFetchAhead)
          __builtin_prefetch(own + stream * run + index + 2048 / sizeof(Words), 0, 2);
        total ^= own[stream * run + index];
      }
    }
    sink = total[0];
  });
  return run * kStreams * threads * sizeof(Words) / seconds / 1e9;
}

double multiply_rate(int threads) {
  constexpr int kChains = kLanes == 8 ? 12 : 16;
  constexpr long kSteps = 10'000'000;
  const double seconds = median_seconds(threads, [](int) {
    const Vec x = Vec{} + (0.5f + sink * 0);
    Vec sums[kChains];
#pragma GCC unroll 16
    for (int chain = 0; chain < kChains; ++chain) sums[chain] = x + static_cast<float>(chain);
    for (long step = 0; step < kSteps; ++step) {
#pragma GCC unroll 16
      for (Vec& sum : sums) sum = multiply_add(sum, x);
    }
#pragma GCC unroll 16
    for (const Vec& sum : sums) sink = sum[0];
  });
  return 1.0 * threads * kSteps * kChains * kLanes * kFlopsPerLane / seconds / 1e9;
}

int main(int argc, char** argv) {
  const int threads = argc == 2 ? std::atoi(argv[1]) : 0;
  if (threads < 1) return std::fputs("usage: limits THREADS\n", stderr), 2;
  constexpr size_t kBytes = size_t{1} << 30;
  void* memory = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) return std::perror("mmap"), 1;
  madvise(memory, kBytes, MADV_HUGEPAGE);
  const auto* data = static_cast<const Words*>(std::memset(memory, 1, kBytes));
  const double bandwidth =
      std::max({read_bandwidth<1>(data, kBytes, threads), read_bandwidth<2>(data, kBytes, threads),
                read_bandwidth<4>(data, kBytes, threads), read_bandwidth<8>(data, kBytes, threads),
                read_bandwidth<2, true>(data, kBytes, threads)});
  std::printf("%.2f %.2f\n", bandwidth, multiply_rate(threads));
}
