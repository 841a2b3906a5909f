// Flash attention for the CPU, with a relative position bias, a soft-cap, dropout and key spans.
// attention_cpu.py calls this. It uses no torch headers, so that it compiles in seconds.
//
// Scores are held as [keys][TILE queries]. With queries in the vector lanes, the softmax needs no sums across
// lanes, and a key's bias for consecutive queries is one load from the reversed bias.

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <memory>
#include <utility>
#include <vector>

#include "../simd.h"

namespace {

constexpr int64_t TILE = 64;   // queries at a time
constexpr int64_t BLOCK = 96;  // keys at a time
// Finite, as in transformers: a query that sees no key averages every value.
constexpr float HIDDEN = -3.4028234e38f;

// A [batch, heads, length, width] tensor whose last dimension is contiguous.
struct View {
  void* data;
  int64_t batch_stride, head_stride, stride;
  template <class T>
  T* at(int64_t row, int64_t head, int64_t position) const {
    return static_cast<T*>(data) + row * batch_stride + head * head_stride + position * stride;
  }
};

// attention_cpu.py mirrors this, field for field.
struct Call {
  View query, key, value, output;
  View statistics;                   // per query: the largest score, and one over the sum of exponentials
  View first, stop;                  // int32 per span (of two) and query: it may see keys first <= j < stop
  View real_before;                  // int32 per key, and one more: the count of unpadded keys before it
  View bias;                         // reversed and padded by TILE: query i, key j is at keys - 1 - j + i
  View grad_output, grad_query, grad_key, grad_value, grad_bias;  // the last three have batch * splits rows
  int64_t batch, heads, key_heads, queries, keys, key_width, value_width;
  int64_t splits, threads, seed;
  double scale, softcap, dropout;
};

// One thread's work on one key head of one batch row.
template <class T>
class Worker {
  using V = Vector<T>;
  using Bits = RandomBits<T>;
  static constexpr int64_t W = LANES<T>;

 public:
  Worker(const Call& call, bool backward)
      : c(call), backward(backward), dk(round_up(c.key_width, W)), dv(round_up(c.value_width, W)),
        query_scale(c.softcap ? c.scale / c.softcap : c.scale), softcap(c.softcap),
        keep_scale(c.dropout < 1 ? 1 / (1 - c.dropout) : 0), drop_below(c.dropout * 4294967295.0),
        key(c.keys * dk), value(c.keys * dv), grad_key(backward * c.keys * dk),
        grad_value(backward * c.keys * dv), query(TILE * dk), query_t(dk * TILE), grad(TILE * dv),
        grad_t(dv * TILE), output(TILE * dv),
        sum(TILE * std::max(dk, dv)), scores(BLOCK * TILE), grad_scores(BLOCK * TILE) {}

  // The key head's tiles are dealt out among `splits` tasks, so that few heads still fill many threads.
  void run(int64_t task) {
    const int64_t part = task / c.key_heads, group = task % c.key_heads, sharing = c.heads / c.key_heads;
    const int64_t tiles = round_up(c.queries, TILE) / TILE;
    row = part / c.splits;
    real_before = c.real_before.at<int32_t>(row, 0, 0);
    copy_rows<T>(key, dk, c.key.at<T>(row, group, 0), c.key.stride, c.keys, c.key_width);
    copy_rows<T>(value, dv, c.value.at<T>(row, group, 0), c.value.stride, c.keys, c.value_width);
    grad_key.clear();
    grad_value.clear();
    for (int64_t item = part % c.splits; item < sharing * tiles; item += c.splits) {
      begin_tile(group * sharing + item / tiles, item % tiles * TILE);
      backward ? backward_tile(part) : forward_tile();
    }
    if (!backward) return;
    copy_rows<T>(c.grad_key.at<T>(part, group, 0), c.grad_key.stride, grad_key, dk, c.keys, c.key_width);
    copy_rows<T>(c.grad_value.at<T>(part, group, 0), c.grad_value.stride, grad_value, dv, c.keys,
                 c.value_width);
  }

 private:
  void begin_tile(int64_t tile_head, int64_t tile_top) {
    head = tile_head, top = tile_top, height = std::min(TILE, c.queries - top);
    bool blind = false;  // some query sees no key
    for (int64_t i = 0; i < TILE; ++i) {
      const int64_t position = top + std::min(i, height - 1);
      int32_t seen = 0;
      for (int span : {0, 1}) {
        const int32_t from = *c.first.at<int32_t>(row, span, position);
        const int32_t to = *c.stop.at<int32_t>(row, span, position);
        first[span][i] = from, stop[span][i] = to;
        seen += real_before[to] - real_before[from];
      }
      blind |= seen == 0;
      streams[i] = mix64(mix64(c.seed) + (row * c.heads + head) * c.queries + position);
    }
    blocks.clear();
    if (blind) add_blocks(0, c.keys);
    for (int span = 0; span < 2 && !blind; ++span) {
      // Both ends of a span only move right from one query to the next.
      int64_t from = first[span][0], to = stop[span][TILE - 1];
      while (from < to && !is_real(from)) ++from;
      while (from < to && !is_real(to - 1)) --to;
      add_blocks(from, to);
    }
    bias = c.bias.data ? c.bias.at<T>(0, head, c.keys - 1 + top) : nullptr;
    copy_rows<T>(query, dk, c.query.at<T>(row, head, top), c.query.stride, height, c.key_width, query_scale);
    transpose<T>(query_t, TILE, query, dk, height, c.key_width);
  }

  void add_blocks(int64_t from, int64_t to) {
    for (int64_t start = from; start < to; start += BLOCK)
      blocks.emplace_back(start, std::min(BLOCK, to - start));
  }

  bool is_real(int64_t j) const { return real_before[j + 1] != real_before[j]; }
  int span_of(int64_t j) const { return j >= first[1][0]; }
  bool seen_by_all(int64_t j) const {
    return is_real(j) && first[span_of(j)][TILE - 1] <= j && j < stop[span_of(j)][0];
  }

  // The bias and the mask for key j and the queries from lane i.
  V finish(V score, int64_t j, int64_t i, bool unmasked) const {
    if (bias) score += load(bias - j + i);
    if (unmasked) return score;
    const V at = splat<T>(is_real(j) ? j : -1);
    const int span = span_of(j);
    return (load(first[span] + i) <= at) & (at < load(stop[span] + i)) ? score : splat<T>(HIDDEN);
  }

  // A hash of the seed, the query and the key decides, so both passes agree and no mask is stored.
  V dropped_out(V weight, int64_t j, int64_t i) const {
    Bits bits;
    std::memcpy(&bits, streams + i, sizeof bits);
    bits = mix32(bits ^ mix32(static_cast<uint32_t>(j)));
    return __builtin_convertvector(bits >= drop_below, Integers<T>) ? weight * keep_scale : V{};
  }

  void forward_tile() {
    alignas(64) T largest[TILE], total[TILE] = {}, shrink[TILE];
    std::fill_n(largest, TILE, HIDDEN);
    sum.clear();
    for (const auto& [start, count] : blocks) {
      matmul<T, false>(scores, TILE, key + start * dk, dk, 1, query_t, TILE, count, TILE, c.key_width);
      V peak[TILE / W], added[TILE / W] = {};
      std::memcpy(peak, largest, sizeof peak);
      for (int64_t j = 0; j < count; ++j) {
        const bool unmasked = seen_by_all(start + j);
        UNROLL for (int64_t i = 0; i < TILE; i += W) {
          V score = load(scores + j * TILE + i);
          score = finish(softcap ? tanh_lanes(score) * softcap : score, start + j, i, unmasked);
          store(scores + j * TILE + i, score);
          peak[i / W] = peak[i / W] > score ? peak[i / W] : score;
        }
      }
      for (int64_t j = 0; j < count; ++j) {
        UNROLL for (int64_t i = 0; i < TILE; i += W) {
          const V weight = exp_lanes(load(scores + j * TILE + i) - peak[i / W]);
          added[i / W] += weight;
          store(scores + j * TILE + i, drop_below ? dropped_out(weight, start + j, i) : weight);
        }
      }
      for (int64_t i = 0; i < TILE; i += W) {
        const V factor = exp_lanes(load(largest + i) - peak[i / W]);
        store(shrink + i, factor);
        store(total + i, load(total + i) * factor + added[i / W]);
        store(largest + i, peak[i / W]);
      }
      for (int64_t i = 0; i < height; ++i)
        if (shrink[i] != 1) copy_rows<T>(sum + i * dv, 0, sum + i * dv, 0, 1, dv, shrink[i]);
      matmul<T, true>(sum, dv, scores, 1, TILE, value + start * dv, dv, height, dv, count);
    }
    for (int64_t i = 0; i < height; ++i) {
      T* statistics = c.statistics.at<T>(row, head, top + i);
      statistics[0] = largest[i], statistics[1] = 1 / total[i];
      T* output = c.output.at<T>(row, head, top + i);
      copy_rows<T>(output, c.output.stride, sum + i * dv, dv, 1, c.value_width, statistics[1]);
    }
  }

  void backward_tile(int64_t part) {
    alignas(64) T largest[TILE], normaliser[TILE] = {}, mean_grad[TILE] = {};
    std::fill_n(largest, TILE, -HIDDEN);  // lanes past the last query get no weight
    copy_rows<T>(grad, dv, c.grad_output.at<T>(row, head, top), c.grad_output.stride, height, c.value_width);
    transpose<T>(grad_t, TILE, grad, dv, height, c.value_width);
    for (int64_t i = 0; i < height; ++i) {
      const T* statistics = c.statistics.at<T>(row, head, top + i);
      largest[i] = statistics[0], normaliser[i] = statistics[1];
    }
    // Summed in the order of the matmuls below, so that they cancel exactly when one key has all the weight.
    copy_rows<T>(output, dv, c.output.at<T>(row, head, top), c.output.stride, height, c.value_width);
    transpose<T>(sum, TILE, output, dv, height, c.value_width);
    for (int64_t at = 0; at < c.value_width * TILE; at += W)
      store(mean_grad + at % TILE, load(mean_grad + at % TILE) + load(grad_t + at) * load(sum + at));
    T* grad_bias = c.grad_bias.data ? c.grad_bias.at<T>(part, head, c.keys - 1 + top) : nullptr;
    sum.clear();
    for (const auto& [start, count] : blocks) {
      matmul<T, false>(scores, TILE, key + start * dk, dk, 1, query_t, TILE, count, TILE, c.key_width);
      matmul<T, false>(grad_scores, TILE, value + start * dv, dv, 1, grad_t, TILE, count, TILE,
                        c.value_width);
      for (int64_t j = 0; j < count; ++j) {
        const bool unmasked = seen_by_all(start + j);
        UNROLL for (int64_t i = 0; i < TILE; i += W) {
          const V raw = load(scores + j * TILE + i), squashed = softcap ? tanh_lanes(raw) : raw;
          const V score = finish(softcap ? squashed * softcap : raw, start + j, i, unmasked);
          const V weight = exp_lanes(score - load(largest + i)) * load(normaliser + i);
          const V used = drop_below ? dropped_out(weight, start + j, i) : weight;
          const V slope = used * load(grad_scores + j * TILE + i) - weight * load(mean_grad + i);
          if (grad_bias) store(grad_bias - start - j + i, load(grad_bias - start - j + i) + slope);
          store(scores + j * TILE + i, used);
          store(grad_scores + j * TILE + i, softcap ? slope * softcap * (1 - squashed * squashed) : slope);
        }
      }
      matmul<T, true>(grad_value + start * dv, dv, scores, TILE, 1, grad, dv, count, dv, height);
      matmul<T, true>(grad_key + start * dk, dk, grad_scores, TILE, 1, query, dk, count, dk, height);
      matmul<T, true>(sum, dk, grad_scores, 1, TILE, key + start * dk, dk, height, dk, count);
    }
    copy_rows<T>(c.grad_query.at<T>(row, head, top), c.grad_query.stride, sum, dk, height, c.key_width,
                 query_scale);
  }

  const Call& c;
  const bool backward;
  const int64_t dk, dv;  // the widths, padded with zeros to whole vectors
  const T query_scale, softcap, keep_scale;
  const uint32_t drop_below;
  Buffer<T> key, value, grad_key, grad_value, query, query_t, grad, grad_t, output, sum, scores, grad_scores;

  // The tile in hand.
  int64_t row, head, top, height;
  std::vector<std::pair<int64_t, int64_t>> blocks;  // the keys to score: each block's start and count
  const int32_t* real_before;
  const T* bias;
  alignas(64) T first[2][TILE], stop[2][TILE];
  uint32_t streams[TILE];
};

template <class T>
int run_all(const Call& call, bool backward) {
  const int64_t tasks = call.batch * call.splits * call.key_heads;
  int failed = 0;
#pragma omp parallel num_threads(call.threads) reduction(| : failed)
  {
    const FlushDenormals flush;
    std::unique_ptr<Worker<T>> worker;
#pragma omp for schedule(dynamic)
    for (int64_t task = 0; task < tasks; ++task) {
      try {
        if (!worker) worker = std::make_unique<Worker<T>>(call, backward);
        worker->run(task);
      } catch (const std::bad_alloc&) {
        failed = 1;
      }
    }
  }
  return failed;
}

}  // namespace

// Returns nonzero when memory ran out.
extern "C" int attention(const Call* call, int is_double, int backward) {
  return is_double ? run_all<double>(*call, backward) : run_all<float>(*call, backward);
}
