// Vector arithmetic for the CPU kernels, in the vector extension that GCC and Clang share.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <new>
#if defined(__SSE__)
#include <xmmintrin.h>
#endif

#define UNROLL _Pragma("GCC unroll 8")
#define INLINE inline __attribute__((always_inline))

namespace {

// A matmul keeps PATCH_ROWS x PATCH_VECTORS sums in registers: 24 of AVX-512's 32, or 12 of AVX2's 16.
#if defined(__AVX512F__)
constexpr int VECTOR_BYTES = 64, PATCH_VECTORS = 4;
#elif defined(__AVX2__)
constexpr int VECTOR_BYTES = 32, PATCH_VECTORS = 2;
#else
constexpr int VECTOR_BYTES = 16, PATCH_VECTORS = 2;
#endif
constexpr int PATCH_ROWS = 6;

template <class T>
constexpr int64_t LANES = VECTOR_BYTES / sizeof(T);

template <class T, int64_t COUNT>
struct Lanes {
  typedef T type __attribute__((vector_size(COUNT * sizeof(T))));
};
template <class T>
using Vector = typename Lanes<T, LANES<T>>::type;
template <class T>
using Integers = decltype(Vector<T>{} < Vector<T>{});
template <class T>
using RandomBits = typename Lanes<uint32_t, LANES<T>>::type;

constexpr int64_t round_up(int64_t n, int64_t step) { return (n + step - 1) / step * step; }

template <class T>
INLINE Vector<T> load(const T* from) {
  Vector<T> vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

// Not memcpy, which the compiler must assume may change any variable.
template <class T>
INLINE void store(T* to, Vector<T> vector) {
  typedef T Unaligned __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(T))));
  *reinterpret_cast<Unaligned*>(to) = vector;
}

template <class T>
INLINE Vector<T> splat(T value) {
  return value - Vector<T>{};
}

// Splits e^x into power * (1 + rest), where power is 2^n and rest comes from Taylor's series on |r| < 0.35.
INLINE void split_exp(Vector<float> x, Vector<float>& power, Vector<float>& rest) {
  constexpr float ROUNDER = 12582912 + 127;  // adding 1.5 * 2^23 rounds; 127 is the exponent's bias
  const Vector<float> shifted = x * 1.44269504f + ROUNDER, n = shifted - ROUNDER;
  const Vector<float> r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2 in two parts
  rest = r * (1.f / 5040) + 1.f / 720;
  UNROLL for (float coefficient : {1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f}) rest = rest * r + coefficient;
  rest *= r;
  power = (Vector<float>)((RandomBits<float>)shifted << 23);
}

// For x <= 0. Like tanh_lanes, it passes NaN on, so that a diverged run is noticed.
INLINE Vector<float> exp_lanes(Vector<float> x) {
  Vector<float> power, rest;
  split_exp(x, power, rest);
  return x < -87.f ? Vector<float>{} : power * rest + power;
}

INLINE Vector<float> tanh_lanes(Vector<float> x) {
  x = x > 20.f ? splat(20.f) : x;
  x = x < -20.f ? splat(-20.f) : x;
  Vector<float> power, rest;
  split_exp(x + x, power, rest);
  const Vector<float> expm1 = power * rest + (power - 1);  // keeps its precision near zero
  return expm1 / (expm1 + 2);
}

// float64 is for checking results, so it takes the C library's functions.
__attribute__((noinline)) Vector<double> exp_lanes(Vector<double> x) {
  for (int lane = 0; lane < LANES<double>; ++lane) x[lane] = std::exp(x[lane]);
  return x;
}

__attribute__((noinline)) Vector<double> tanh_lanes(Vector<double> x) {
  for (int lane = 0; lane < LANES<double>; ++lane) x[lane] = std::tanh(x[lane]);
  return x;
}

// The finalisers of MurmurHash3 and SplitMix64.
template <class U>
INLINE U mix32(U x) {
  x = (x ^ (x >> 16)) * 0x85ebca6bu;
  x = (x ^ (x >> 13)) * 0xc2b2ae35u;
  return x ^ (x >> 16);
}

inline uint64_t mix64(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9u;
  x = (x ^ (x >> 27)) * 0x94d049bb133111ebu;
  return x ^ (x >> 31);
}

template <class T>
struct Operands {
  T* c;
  const T *a, *b;
  int64_t c_stride, a_stride, a_step, b_stride, depth;
};

template <class T, bool ADD, int ROWS, int VECTORS>
INLINE void patch(const Operands<T>& o, int64_t row, int64_t column) {
  Vector<T> sums[ROWS][VECTORS] = {};
  const T *a = o.a + row * o.a_stride, *b = o.b + column;
  _Pragma("GCC unroll 2") for (int64_t k = 0; k < o.depth; ++k, a += o.a_step, b += o.b_stride) {
    UNROLL for (int m = 0; m < ROWS; ++m)
      UNROLL for (int n = 0; n < VECTORS; ++n) sums[m][n] += a[m * o.a_stride] * load(b + n * LANES<T>);
  }
  UNROLL for (int m = 0; m < ROWS; ++m) {
    T* c = o.c + (row + m) * o.c_stride + column;
    UNROLL for (int n = 0; n < VECTORS; ++n)
      store(c + n * LANES<T>, ADD ? sums[m][n] + load(c + n * LANES<T>) : sums[m][n]);
  }
}

template <class T, bool ADD, int VECTORS>
INLINE void panel(const Operands<T>& o, int64_t rows, int64_t column) {
  int64_t row = 0;
  for (; row + PATCH_ROWS <= rows; row += PATCH_ROWS) patch<T, ADD, PATCH_ROWS, VECTORS>(o, row, column);
  for (; row + 2 <= rows; row += 2) patch<T, ADD, 2, VECTORS>(o, row, column);
  if (row < rows) patch<T, ADD, 1, VECTORS>(o, row, column);
}

// c = a b, or c += a b. a[m][k] is at m * a_stride + k * a_step; columns is a whole number of vectors.
template <class T, bool ADD>
__attribute__((noinline)) void matmul(T* c, int64_t c_stride, const T* a, int64_t a_stride, int64_t a_step,
                                       const T* b, int64_t b_stride, int64_t rows, int64_t columns,
                                       int64_t depth) {
  const Operands<T> o{c, a, b, c_stride, a_stride, a_step, b_stride, depth};
  constexpr int64_t WIDE = PATCH_VECTORS * LANES<T>;
  int64_t column = 0;
  for (; column + WIDE <= columns; column += WIDE) panel<T, ADD, PATCH_VECTORS>(o, rows, column);
  for (; column < columns; column += LANES<T>) panel<T, ADD, 1>(o, rows, column);
}

template <class T>
void copy_rows(T* to, int64_t to_stride, const T* from, int64_t from_stride, int64_t rows, int64_t width,
               T factor = 1) {
  for (int64_t row = 0; row < rows; ++row, to += to_stride, from += from_stride) {
    int64_t i = 0;
    for (; i + LANES<T> <= width; i += LANES<T>) {
      // One head's rows lie too far apart for the processor to fetch ahead by itself.
      __builtin_prefetch(from + i + 8 * from_stride, 0, 2);
      __builtin_prefetch(to + i + 8 * to_stride, 1, 2);
      store(to + i, load(from + i) * factor);
    }
    for (; i < width; ++i) to[i] = from[i] * factor;
  }
}

// Each row of the result is filled up to its stride with zeros.
template <class T>
void transpose(T* to, int64_t to_stride, const T* from, int64_t from_stride, int64_t rows, int64_t width) {
  for (int64_t i = 0; i < width; ++i, to += to_stride) {
    UNROLL for (int64_t row = 0; row < rows; ++row) to[row] = from[row * from_stride + i];
    std::fill(to + rows, to + to_stride, 0);
  }
}

// Zeroed memory that starts on a cache line.
template <class T>
class Buffer {
 public:
  explicit Buffer(int64_t size) : size(size), data(static_cast<T*>(operator new(size * sizeof(T), LINE))) {
    clear();
  }
  Buffer(const Buffer&) = delete;
  ~Buffer() { operator delete(data, LINE); }
  void clear() { std::fill_n(data, size, 0); }
  operator T*() const { return data; }

 private:
  static constexpr std::align_val_t LINE{64};
  const int64_t size;
  T* const data;
};

// Sharp attention gives weights so small that their products are denormal, which x86 computes very slowly.
struct FlushDenormals {
#if defined(__SSE__)
  const unsigned saved = _mm_getcsr();
  FlushDenormals() { _mm_setcsr(saved | 0x8040); }
  ~FlushDenormals() { _mm_setcsr(saved); }
#endif
};

}  // namespace
