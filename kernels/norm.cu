// Layer and RMS norm, fused with a learned or a modulating scale and shift. A row is read once and stays in registers.
#include "quantise.cuh"

struct NormParams {
  Matrix<const bf16> input;
  Matrix<bf16> output;  // or quantised
  Lookup scale, shift;
  int width, centred, silu;
  float epsilon;
};

// ROW_SCALE writes quantised rows in which all blocks have the same scale.
enum Output { BF16, BLOCK_SCALES, ROW_SCALE };

// TEAM threads share a row, with up to VECTORS groups of eight elements each.
template <int TEAM, int VECTORS, Output OUTPUT = BF16> struct Norm {
  using Params = NormParams;
  static constexpr int THREADS = TEAM > 128 ? TEAM : 128;
  static_assert(TEAM <= 32 || TEAM == THREADS);
  static constexpr Geometry GEOMETRY{THREADS, THREADS / TEAM, 8 * TEAM * VECTORS};

  template <int ROUND> DEVICE static float team_sum(float value) {
    if constexpr (TEAM <= 32) {
      return lane_sum<TEAM>(value);
    } else {
      __shared__ float partial[TEAM / 32];
      value = lane_sum<32>(value);
      if (lane_index() == 0) partial[threadIdx.x / 32] = value;
      __syncthreads();
      return lane_sum<TEAM / 32>(partial[threadIdx.x % (TEAM / 32)]);
    }
  }

  DEVICE static float row_scale(float largest) {
    static_assert(TEAM == THREADS);
    __shared__ float partial[TEAM / 32];
    const float own = block_scale<32>(largest);
    if (lane_index() == 0) partial[threadIdx.x / 32] = own;
    __syncthreads();
    float scale = 0;
#pragma unroll
    for (int warp = 0; warp < TEAM / 32; ++warp) scale = fmaxf(scale, partial[warp]);
    return scale;
  }

  DEVICE static void run(const Params& p) {
    const int wanted = blockIdx.x * (THREADS / TEAM) + threadIdx.x / TEAM, row = min(wanted, p.input.rows - 1);
    const auto column = [](int v) { return (v * TEAM + int(threadIdx.x % TEAM)) * 8; };
    const float *scale = p.scale[row], *shift = p.shift ? p.shift[row] : nullptr;
    // A narrow row is all latency, so its vectors are fetched while the previous kernel runs.
    Floats<8> scales = {}, shifts = {};
    const auto fetch = [&](int v) {
      scales = Floats<8>::load(scale + column(v));
      if (shift) shifts = Floats<8>::load(shift + column(v));
    };
    if (column(0) < p.width) fetch(0);
    take_turn();

    Floats<8> values[VECTORS] = {};
    float sum = 0, squares = 0;
#pragma unroll
    for (int v = 0; v < VECTORS; ++v)
      if (column(v) < p.width) values[v] = Floats<8>::load(p.input[row] + column(v));
#pragma unroll
    for (int i = 0; i < 8 * VECTORS; ++i) sum += values[i / 8][i % 8];
    const float mean = p.centred ? team_sum<0>(sum) / p.width : 0;
#pragma unroll
    for (int i = 0; i < 8 * VECTORS; ++i) {
      const float centred = values[i / 8][i % 8] -= mean;
      if (column(i / 8) < p.width) squares = fmaf(centred, centred, squares);
    }
    const float inverse = inverse_rms(team_sum<1>(squares), p.width, p.epsilon);
    const auto quantised = [&] { return QuantisedRows{p.output.as<e4m3>(), p.width}; };
    float largest = 0;
#pragma unroll
    for (int v = 0; v < VECTORS; ++v) {
      const bool inside = column(v) < p.width && wanted <= row;
      if (!inside && OUTPUT != BLOCK_SCALES) break;  // a scale takes whole warps
      if (v > 0 && inside) fetch(v);
#pragma unroll
      for (int i = 0; i < 8; ++i) values[v][i] = fmaf(values[v][i] * inverse, scales[i], shifts[i]);
      if (p.silu) {
#pragma unroll
        for (int i = 0; i < 8; ++i) values[v][i] = silu(values[v][i]);
      }
      if constexpr (OUTPUT == ROW_SCALE) largest = fmaxf(largest, largest_magnitude(values[v]));
      else if constexpr (OUTPUT == BLOCK_SCALES) store_quantised(quantised(), row, column(v), inside, values[v]);
      else values[v].store(p.output[row] + column(v));
    }
    if constexpr (OUTPUT == ROW_SCALE) {
      const float shared_scale = row_scale(largest);
#pragma unroll
      for (int v = 0; v < VECTORS; ++v)
        if (column(v) < p.width) store_scaled(quantised(), row, column(v), values[v], shared_scale);
    }
  }
};

KERNEL(norm_128, 8, Norm<16, 1>)
KERNEL(norm_512, 8, Norm<32, 2>)
KERNEL(norm_3072, 8, Norm<128, 3>)
KERNEL(norm_8192, 2, Norm<512, 2>)
// The VAE's rows are many and narrow. These fit them exactly, and keep three loads of every lane in flight.
KERNEL(norm_96, 8, Norm<4, 3>)
KERNEL(norm_192, 8, Norm<8, 3>)
KERNEL(norm_384, 8, Norm<16, 3>)
KERNEL(norm_128_quantised, 8, Norm<16, 1, BLOCK_SCALES>)
KERNEL(norm_512_quantised, 8, Norm<32, 2, BLOCK_SCALES>)
KERNEL(norm_3072_quantised, 8, Norm<128, 3, BLOCK_SCALES>)
KERNEL(norm_8192_quantised, 2, Norm<512, 2, BLOCK_SCALES>)
KERNEL(norm_3072_quantised_row_scale, 6, Norm<128, 3, ROW_SCALE>)
