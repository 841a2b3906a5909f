// float32 matrix products behind torch's mm and addmm. products.py installs this, and says why.
#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/addmm_cpu_dispatch.h>
#include <ATen/ops/empty_cpu_dispatch.h>
#include <ATen/ops/mm_cpu_dispatch.h>
#include <torch/library.h>

#include <utility>

#include "simd.h"

namespace {

using at::Scalar;
using at::Tensor;
using V = Vector<float>;

constexpr int64_t W = LANES<float>, PANEL = PATCH_VECTORS * W;
// A block of the right side, DEPTH x COLUMNS, stays in the second-level cache while the left side passes by.
// Sums run along DEPTH in one order, so the result doesn't depend on the number of threads.
constexpr int64_t DEPTH = 256, COLUMNS = 512, ROWS = 48;
constexpr int64_t SHORTEST_SIDE = 32;  // below this, copying the blocks costs more than it saves

struct Matrix {
  float* data;
  int64_t row_step, column_step;  // one of them is 1
  explicit Matrix(const Tensor& t)
      : data(t.data_ptr<float>()), row_step(t.stride(0)), column_step(t.stride(1)) {}
  float* at(int64_t row, int64_t column) const { return data + row * row_step + column * column_step; }
};

struct Span {
  int64_t first, stop;
};

template <int64_t FROM, size_t... LANE>
INLINE V interleaved(V even, V odd, std::index_sequence<LANE...>) {
  return V{(LANE % 2 ? odd : even)[FROM + LANE / 2]...};
}

// Interleaving the two halves log2(W) times transposes a square.
INLINE void transpose_square(float* to, const float* from, int64_t from_stride, float factor) {
  V rows[W], next[W];
  _Pragma("GCC unroll 16") for (int i = 0; i < W; ++i) rows[i] = load(from + i * from_stride) * factor;
  UNROLL for (int round = 1; round < W; round *= 2) {
    UNROLL for (int i = 0; i < W / 2; ++i) {
      next[2 * i] = interleaved<0>(rows[i], rows[i + W / 2], std::make_index_sequence<W>());
      next[2 * i + 1] = interleaved<W / 2>(rows[i], rows[i + W / 2], std::make_index_sequence<W>());
    }
    _Pragma("GCC unroll 16") for (int i = 0; i < W; ++i) rows[i] = next[i];
  }
  _Pragma("GCC unroll 16") for (int i = 0; i < W; ++i) store(to + i * PANEL, rows[i]);
}

// One thread's part of c = alpha a b, or of c += alpha a b.
class Worker {
 public:
  Matrix c, a, b;
  int64_t inner;
  float alpha;
  bool adds;

  void run(Span rows, Span columns) const {
    static thread_local Buffer<float> right(DEPTH * COLUMNS), left(DEPTH * ROWS);
    const int64_t all = columns.stop - columns.first;
    const int64_t even = round_up((all - 1) / ((all - 1) / COLUMNS + 1) + 1, PANEL);
    for (int64_t column = columns.first; column < columns.stop; column += even) {
      const int64_t width = std::min(even, columns.stop - column);
      for (int64_t k = 0; k < inner; k += DEPTH) {
        const int64_t depth = std::min(DEPTH, inner - k);
        copy_panels(right, k, depth, column, width);
        for (int64_t row = rows.first; row < rows.stop; row += ROWS) {
          const int64_t height = std::min(ROWS, rows.stop - row);
          Operands<float> block{c.at(row, column), a.at(row, k), right, c.row_step, a.row_step, 1, PANEL,
                                depth};
          if (a.column_step != 1) {
            copy_rows<float>(left, ROWS, block.a, a.column_step, depth, height);
            block.a = left, block.a_stride = 1, block.a_step = ROWS;
          }
          adds || k ? multiply<true>(block, height, width) : multiply<false>(block, height, width);
        }
      }
    }
  }

 private:
  // Into panels of [depth][PANEL], one after another.
  void copy_panels(float* to, int64_t k, int64_t depth, int64_t column, int64_t width) const {
    for (int64_t done = 0; done < width; done += PANEL, to += depth * PANEL) {
      const int64_t count = std::min(PANEL, width - done);
      const float* from = b.at(k, column + done);
      if (count < PANEL) std::fill_n(to, depth * PANEL, 0);
      if (b.column_step == 1) {
        copy_rows<float>(to, PANEL, from, b.row_step, depth, count, alpha);
        continue;
      }
      for (int64_t j = 0; j < count; j += W) {
        int64_t i = 0;
        for (; j + W <= count && i + W <= depth; i += W)
          transpose_square(to + i * PANEL + j, from + j * b.column_step + i, b.column_step, alpha);
        for (; i < depth; ++i)
          for (int64_t lane = j; lane < std::min(j + W, count); ++lane)
            to[i * PANEL + lane] = from[lane * b.column_step + i] * alpha;
      }
    }
  }

  template <bool ADD>
  static void multiply(const Operands<float>& o, int64_t height, int64_t width) {
    for (int64_t done = 0; done < width; done += PANEL) {
      const int64_t count = std::min(PANEL, width - done);
      const float* panel = o.b + done * o.depth;
      if (count % W == 0) {
        product<float, ADD>(o.c + done, o.c_stride, o.a, o.a_stride, o.a_step, panel, PANEL, height, count,
                            o.depth);
        continue;
      }
      // Whole vectors would reach past the result's last column.
      alignas(64) float edge[ROWS * PANEL];
      product<float, false>(edge, PANEL, o.a, o.a_stride, o.a_step, panel, PANEL, height, round_up(count, W),
                            o.depth);
      for (int64_t i = 0; i < height; ++i) {
        float* result = o.c + i * o.c_stride + done;
        for (int64_t j = 0; j < count; ++j) result[j] = (ADD ? result[j] : 0) + edge[i * PANEL + j];
      }
    }
  }
};

Span share(int64_t size, int64_t unit, int64_t part, int64_t parts) {
  const int64_t units = round_up(size, unit) / unit;
  return {units * part / parts * unit, std::min(size, units * (part + 1) / parts * unit)};
}

// Into how many runs of columns to cut the result. Copying a side costs about as much as 16 more lines of it.
int64_t column_parts(int64_t rows, int64_t columns, int64_t threads) {
  int64_t best = 1, least = INT64_MAX;
  for (int64_t parts = 1; parts <= threads; ++parts) {
    const int64_t height = (rows - 1) / (threads / parts) + 1;
    const int64_t width = round_up((columns - 1) / parts + 1, PANEL);
    if (const int64_t cost = (height + 16) * (width + 16); cost < least) best = parts, least = cost;
  }
  return best;
}

void run(const Tensor& c, const Tensor& a, const Tensor& b, float alpha, bool adds) {
  const Worker worker{Matrix(c), Matrix(a), Matrix(b), a.size(1), alpha, adds};
  const int64_t threads = at::get_num_threads(), across = column_parts(c.size(0), c.size(1), threads);
  at::parallel_for(0, threads / across * across, 1, [&](int64_t first, int64_t stop) {
    for (int64_t task = first; task < stop; ++task) {
      const Span rows = share(c.size(0), PATCH_ROWS, task / across, threads / across);
      const Span columns = share(c.size(1), PANEL, task % across, across);
      if (rows.first < rows.stop && columns.first < columns.stop) worker.run(rows, columns);
    }
  });
}

// Whatever these don't accept, mistakes included, goes to torch's own code.
bool suits(const Tensor& t) {
  return t.scalar_type() == at::kFloat && t.dim() == 2 && std::min(t.size(0), t.size(1)) >= SHORTEST_SIDE &&
         (t.stride(0) == 1 || t.stride(1) == 1) && !t.has_names() && !t.is_neg();
}

bool suits(const Tensor& a, const Tensor& b) { return suits(a) && suits(b) && a.size(1) == b.size(0); }

bool suits(const Tensor& c, const Tensor& a, const Tensor& b) {
  return suits(a, b) && suits(c) && c.size(0) == a.size(0) && c.size(1) == b.size(1) && c.stride(1) == 1 &&
         c.stride(0) >= c.size(1) && !c.is_alias_of(a) && !c.is_alias_of(b);
}

bool suits_sum(const Tensor& start, const Tensor& a, const Tensor& b, const Scalar& beta,
               const Scalar& alpha) {
  return suits(a, b) && start.scalar_type() == at::kFloat && !start.has_names() &&
         (start.sizes().equals({b.size(1)}) || start.sizes().equals({a.size(0), b.size(1)})) &&
         (beta.equal(0) || beta.equal(1)) && !alpha.equal(0) && !alpha.isComplex();
}

Tensor new_result(const Tensor& a, const Tensor& b) {
  return at::cpu::empty({a.size(0), b.size(1)}, a.options());
}

Tensor& mm_out(const Tensor& a, const Tensor& b, Tensor& c) {
  if (!suits(c, a, b)) return at::cpu::mm_outf(a, b, c);
  run(c, a, b, 1, false);
  return c;
}

Tensor mm(const Tensor& a, const Tensor& b) {
  if (!suits(a, b)) return at::cpu::mm(a, b);
  Tensor c = new_result(a, b);
  return mm_out(a, b, c);
}

Tensor& addmm_out(const Tensor& start, const Tensor& a, const Tensor& b, const Scalar& beta,
                  const Scalar& alpha, Tensor& c) {
  if (!suits(c, a, b) || !suits_sum(start, a, b, beta, alpha))
    return at::cpu::addmm_outf(start, a, b, beta, alpha, c);
  if (beta.equal(1) && !c.is_same(start)) c.copy_(start);
  run(c, a, b, alpha.toFloat(), beta.equal(1));
  return c;
}

Tensor addmm(const Tensor& start, const Tensor& a, const Tensor& b, const Scalar& beta, const Scalar& alpha) {
  if (!suits_sum(start, a, b, beta, alpha)) return at::cpu::addmm(start, a, b, beta, alpha);
  Tensor c = new_result(a, b);
  return addmm_out(start, a, b, beta, alpha, c);
}

Tensor& addmm_(Tensor& c, const Tensor& a, const Tensor& b, const Scalar& beta, const Scalar& alpha) {
  if (!suits(c, a, b)) return at::cpu::addmm_(c, a, b, beta, alpha);
  return addmm_out(c, a, b, beta, alpha, c);
}

torch::Library* installed = nullptr;

struct Silence final : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

}  // namespace

// Returns whether this call installed them.
extern "C" int install() {
  if (installed) return false;
  Silence silence;  // torch warns that a kernel is being replaced
  const c10::WarningUtils::WarningHandlerGuard guard(&silence);
  installed = new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CPU, __FILE__, __LINE__);
  installed->impl("mm", &mm).impl("mm.out", &mm_out);
  installed->impl("addmm", &addmm).impl("addmm.out", &addmm_out).impl("addmm_", &addmm_);
  return true;
}

extern "C" void uninstall() { delete std::exchange(installed, nullptr); }
