// CUDA C on the CPU. A block's threads are fibers that run from one barrier or shuffle to the next, in turn.
#include <cmath>
#include <cstdint>
#include <cstring>
#include <ucontext.h>
#include <utility>
#include <vector>
using std::fabs, std::fmod, std::fma, std::sqrt, std::floor, std::ceil, std::rint, std::sin, std::cos, std::asin,
    std::acos, std::atan, std::pow, std::exp, std::expm1, std::log, std::log1p, std::tanh, std::erf;

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(size)
#define __shared__ static
#define __syncthreads() meet(__LINE__)
#define __shfl_xor_sync(members, x, mask) shuffle(x, mask, __LINE__)

static struct { unsigned x; } threadIdx, blockIdx;
struct alignas(16) float4 { float x, y, z, w; };
struct alignas(16) int4 { int x, y, z, w; };
static float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }
static int4 make_int4(int x, int y, int z, int w) { return {x, y, z, w}; }
static int atomicExch(int* at, int x) { return std::exchange(*at, x); }

template <class To, class From> To bits_as(From x) {
  static_assert(sizeof(To) == sizeof(From));
  To y;
  memcpy(&y, &x, sizeof y);
  return y;
}
static float __uint_as_float(unsigned x) { return bits_as<float>(x); }
static unsigned __float_as_uint(float x) { return bits_as<unsigned>(x); }
static double __longlong_as_double(long long x) { return bits_as<double>(x); }
static long long __double_as_longlong(double x) { return bits_as<long long>(x); }

enum { MOST_THREADS = 1024, WARP = 32, STACK = 1 << 16, FINISHED = -1 };
static ucontext_t scheduler, fibers[MOST_THREADS];
static int places[MOST_THREADS];  // The line at which each thread waits.
static uint64_t offered[MOST_THREADS];
static unsigned block_size;
static bool is_faulty;
static void (*body)(void**);
static void** arguments;

static void meet(int line) {
  places[threadIdx.x] = line;
  swapcontext(&fibers[threadIdx.x], &scheduler);
}

template <class T> T shuffle(T x, int mask, int line) {
  is_faulty |= mask >= WARP || block_size % WARP != 0;
  memcpy(&offered[threadIdx.x], &x, sizeof x);
  meet(line);
  memcpy(&x, &offered[threadIdx.x ^ mask], sizeof x);
  meet(line);
  return x;
}

// mma.m16n8k8, from the tables of PTX's manual: where each thread of a warp holds its part of A, B and C.
struct Fragments { float a0, a1, a2, a3, b0, b1; };
static Fragments fragments[MOST_THREADS];
static void multiply_fragments(float* sums, Fragments own) {
  is_faulty |= block_size % WARP != 0;
  fragments[threadIdx.x] = own;
  meet(__LINE__);
  const Fragments* warp = fragments + threadIdx.x / WARP * WARP;
  unsigned group = threadIdx.x % WARP >> 2, in_group = threadIdx.x % 4;
  auto cut = [](float x) { return bits_as<float>(bits_as<unsigned>(x) & 0xffffe000); };
  for (unsigned i = 0; i < 4; i++) {
    unsigned column = in_group * 2 + (i & 1);
    for (unsigned k = 0; k < 8; k++) {
      const Fragments &left = warp[group * 4 + k % 4], &right = warp[column * 4 + k % 4];
      float a = i < 2 ? (k < 4 ? left.a0 : left.a2) : (k < 4 ? left.a1 : left.a3);
      sums[i] += cut(a) * cut(k < 4 ? right.b0 : right.b1);
    }
  }
  meet(__LINE__);
}

static void fiber() {
  body(arguments);
  places[threadIdx.x] = FINISHED;
}

static void run_block(char* stacks) {
  for (unsigned n = 0; n < block_size; n++) {
    getcontext(&fibers[n]);
    fibers[n].uc_stack = {stacks + n * STACK, 0, STACK};
    fibers[n].uc_link = &scheduler;
    makecontext(&fibers[n], fiber, 0);
  }
  // The order alternates, so that a missing barrier shows whichever way the data flows.
  for (unsigned round = blockIdx.x; !is_faulty; round++) {
    for (unsigned n = 0; n < block_size; n++) {
      threadIdx.x = round % 2 ? block_size - 1 - n : n;
      swapcontext(&scheduler, &fibers[threadIdx.x]);
    }
    for (unsigned n = 0; n < block_size; n++) is_faulty |= places[n] != places[0];
    if (places[0] == FINISHED) return;
  }
}

// Returns whether threads diverged at a barrier or a shuffle.
static int run_grid(void (*kernel)(void**), bool cooperates, unsigned blocks, unsigned threads, void** given) {
  static std::vector<char> stacks;
  if (cooperates && stacks.size() < threads * STACK) stacks.resize(threads * STACK);
  body = kernel, arguments = given, block_size = threads, is_faulty = false;
  for (blockIdx.x = 0; blockIdx.x < blocks && !is_faulty; blockIdx.x++) {
    if (cooperates) run_block(stacks.data());
    else for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++) kernel(given);
  }
  return is_faulty;
}

template <class... T, size_t... N> void unpack(void (*kernel)(T...), void** given, std::index_sequence<N...>) {
  kernel(*(T*)given[N]...);
}
template <class... T> void call(void (*kernel)(T...), void** given) {
  unpack(kernel, given, std::index_sequence_for<T...>{});
}
template <class... T> constexpr int parameter_count(void (*)(T...)) { return sizeof...(T); }

#define EXPORT(name, size, cooperates)                                                  \
  extern "C" const int name##_layout[] = {parameter_count(name), size};                 \
  extern "C" int name##_launch(unsigned blocks, unsigned threads, void** given) {       \
    return run_grid([](void** x) { call(name, x); }, cooperates, blocks, threads, given); \
  }
