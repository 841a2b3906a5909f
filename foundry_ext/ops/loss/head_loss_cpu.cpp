// The fused loss's element-wise steps in fp32, on a row that stays in the L1 cache.
// head_loss_kernels.py calls these.
#include "../simd.h"

namespace {

using Floats = Vector<float>;
constexpr int64_t STEP = LANES<float>;
constexpr int64_t PARALLEL_FROM = 32768;  // logits; below this, waking threads costs more than it saves

// Calls visit(values, is_real) on each vector of a row, and stores what it returns if WRITE.
template <bool WRITE, class Visit>
INLINE void each_vector(float* row, int64_t columns, Visit visit) {
  int64_t i = 0;
  _Pragma("GCC unroll 2") for (; i + STEP <= columns; i += STEP) {
    const Floats result = visit(load(row + i), Floats{} == 0);
    if (WRITE) store(row + i, result);
  }
  if (i == columns) return;
  Floats rest{}, lane{};
  for (int64_t j = 0; j < STEP; ++j) lane[j] = j;
  std::memcpy(&rest, row + i, (columns - i) * sizeof(float));
  rest = visit(rest, lane < float(columns - i));
  if (WRITE) std::memcpy(row + i, &rest, (columns - i) * sizeof(float));
}

// A NaN is passed over here, and shows in the sum of exponentials.
// The tanh is taken here too: two short loops overlap better in the processor than one long one.
template <bool CAPPED>
float top_and_squash(float* row, int64_t columns) {
  Floats tops = splat(-INFINITY);
  each_vector<CAPPED>(row, columns, [&](Floats x, Integers<float> is_real) {
    const Floats real = is_real ? x : tops;
    tops = real > tops ? real : tops;
    return CAPPED ? tanh_lanes(x) : x;
  });
  float top = tops[0];
  for (int64_t j = 1; j < STEP; ++j) top = std::max(top, tops[j]);
  return top;
}

template <bool CAPPED>
float exponentiate(float* row, int64_t columns, float top, float softcap) {
  // The floor keeps -inf less -inf from being NaN.
  const Floats shift = CAPPED ? tanh_lanes(splat(top)) : splat(std::max(top, -3e38f));
  Floats sums{};
  each_vector<true>(row, columns, [&](Floats x, Integers<float> is_real) {
    const Floats exponential = exp_lanes(CAPPED ? (x - shift) * softcap : x - shift);
    sums += is_real ? exponential : Floats{};
    return CAPPED ? exponential * (1 - x * x) : exponential;
  });
  float sum = 0;
  for (int64_t j = 0; j < STEP; ++j) sum += sums[j];
  return sum;
}

}  // namespace

extern "C" void scan(float* tile, float* tops, float* masses, int64_t rows, int64_t columns, int64_t threads,
                     float softcap) {
#pragma omp parallel for num_threads(threads) if (rows * columns >= PARALLEL_FROM)
  for (int64_t r = 0; r < rows; ++r) {
    FlushDenormals flush;
    float* row = tile + r * columns;
    tops[r] = (softcap ? top_and_squash<true> : top_and_squash<false>)(row, columns);
    masses[r] = (softcap ? exponentiate<true> : exponentiate<false>)(row, columns, tops[r], softcap);
  }
}

// Flushing here also keeps denormals out of the matrix products that follow, which they would slow severalfold.
extern "C" void finish(float* tile, const float* factors, int64_t rows, int64_t columns, int64_t threads) {
#pragma omp parallel for num_threads(threads) if (rows * columns >= PARALLEL_FROM)
  for (int64_t r = 0; r < rows; ++r) {
    FlushDenormals flush;
    const float factor = factors[r];
    each_vector<true>(tile + r * columns, columns, [&](Floats x, Integers<float>) { return x * factor; });
  }
}
