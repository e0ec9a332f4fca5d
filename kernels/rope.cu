// RoPE: the table of a pass, and the fused QK norm, rotation and KV append.
#include "rope.cuh"

struct Rotations {
  struct Params {
    Matrix<const int> positions, axes;
    Matrix<const float> rates;
    Matrix<float> output;
    int pairs;
  };
  static constexpr Geometry GEOMETRY{256};

  DEVICE static void run(const Params& p) {
    const int index = blockIdx.x * blockDim.x + threadIdx.x, row = index / p.pairs, pair = index % p.pairs;
    float2 turn;
    if (row < p.output.rows) sincosf(p.positions[row][p.axes[0][pair]] * p.rates[0][pair], &turn.y, &turn.x);
    take_turn();
    if (row < p.output.rows) reinterpret_cast<float2*>(p.output[row])[pair] = turn;
  }
};

// A lane keeps its rotations and visits HEADS heads of one row.
template <int LANES> struct Rotate {
  using Params = RotateParams;
  static constexpr int THREADS = 128, HEADS = 4;
  static constexpr Geometry GEOMETRY{THREADS, THREADS / LANES, HEADS};

  DEVICE static void run(const Params& p) {
    const int heads = p.query_heads + p.kv_heads * (p.cache ? 2 : 1);
    const int team = blockIdx.x * (THREADS / LANES) + threadIdx.x / LANES, teams_per_row = ceil_div(heads, HEADS);
    const int row = min(team / teams_per_row, p.qkv.rows - 1), first_head = team % teams_per_row * HEADS;
    const bool active = team / teams_per_row < p.qkv.rows;
    const int slot = p.cache ? *p.slots[row] : -1;
    const HeadPart<LANES> part(p);
    const auto query_weights = part.norm_weights(p, row, false), key_weights = part.norm_weights(p, row, true);
    take_turn();

    const auto turns = part.turns(p, row);
    // A spare head repeats the last one. Behind a branch, each load would be waited for before the next.
    Floats<8> values[HEADS];
#pragma unroll
    for (int h = 0; h < HEADS; ++h) values[h] = part.load(p.qkv[row] + min(first_head + h, heads - 1) * p.size);
#pragma unroll
    for (int h = 0; h < HEADS; ++h) {
      const int head = first_head + h;
      Floats<8> weights;
#pragma unroll
      for (int i = 0; i < 8; ++i) weights[i] = head < p.query_heads ? query_weights[i] : key_weights[i];
      part.rotate(p, head, values[h], weights, turns);
      const bool cached = p.cache && head >= p.query_heads;
      if (!active || head >= heads || (cached && slot < 0)) continue;
      part.store(values[h], cached ? p.cache[slot] + (head - p.query_heads) * p.size : p.qkv[row] + head * p.size);
    }
  }
};

KERNEL(rotations, 1, Rotations)
KERNEL(rotate_4, 6, Rotate<4>)
KERNEL(rotate_8, 6, Rotate<8>)
KERNEL(rotate_16, 6, Rotate<16>)
