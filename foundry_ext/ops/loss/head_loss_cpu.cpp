// The fused loss's element-wise steps in fp32, on a row that stays in the L1 cache.
// kernels.py calls these.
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

// The maximum ignores a NaN, but the sum of exponentials then becomes NaN.
// The tanh is taken here too: two short loops overlap better in the processor than one long one.
template <bool CAPPED>
float max_and_tanh(float* row, int64_t columns) {
  Floats row_maxes = splat(-INFINITY);
  each_vector<CAPPED>(row, columns, [&](Floats x, Integers<float> is_real) {
    const Floats real = is_real ? x : row_maxes;
    row_maxes = real > row_maxes ? real : row_maxes;
    return CAPPED ? tanh_lanes(x) : x;
  });
  float row_max = row_maxes[0];
  for (int64_t j = 1; j < STEP; ++j) row_max = std::max(row_max, row_maxes[j]);
  return row_max;
}

template <bool CAPPED>
float exponentiate(float* row, int64_t columns, float row_max, float softcap) {
  // The floor keeps -inf minus -inf from being NaN.
  const Floats shift = CAPPED ? tanh_lanes(splat(row_max)) : splat(std::max(row_max, -3e38f));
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

extern "C" void scan(float* tile, float* row_maxes, float* sum_exps, int64_t rows, int64_t columns, int64_t threads,
                     float softcap) {
#pragma omp parallel for num_threads(threads) if (rows * columns >= PARALLEL_FROM)
  for (int64_t r = 0; r < rows; ++r) {
    FlushDenormals flush;
    float* row = tile + r * columns;
    row_maxes[r] = (softcap ? max_and_tanh<true> : max_and_tanh<false>)(row, columns);
    sum_exps[r] = (softcap ? exponentiate<true> : exponentiate<false>)(row, columns, row_maxes[r], softcap);
  }
}

// Flushing here also keeps denormals out of the matmuls that follow, which they would slow severalfold.
extern "C" void finish(float* tile, const float* factors, int64_t rows, int64_t columns, int64_t threads) {
#pragma omp parallel for num_threads(threads) if (rows * columns >= PARALLEL_FROM)
  for (int64_t r = 0; r < rows; ++r) {
    FlushDenormals flush;
    const float factor = factors[r];
    each_vector<true>(tile + r * columns, columns, [&](Floats x, Integers<float>) { return x * factor; });
  }
}
