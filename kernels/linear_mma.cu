// Linear on mma.sync: any shape and epilogue, on any card. On Hopper it serves GEMMs too small to repay wgmma's
// set-up.
#include "linear.cuh"
#include "ptx/mma.cuh"

// A block computes BM x BN outputs, each warp WARP_ROWS x 32 of them, from a ring of STAGES tiles that are 64 inputs
// deep. With CONVOLUTION it gathers each input tile from the pixels around its own, so no im2col matrix ever exists,
// and the grid's third axis is the phase.
template <int BM, int BN, int WARP_ROWS, int STAGES, bool CONVOLUTION = false> struct LinearMma {
  using Params = LinearParams;
  static constexpr int BK = 64, SLABS = WARP_ROWS / 16, WARPS_ACROSS = BN / 32;
  static constexpr int THREADS = BM / WARP_ROWS * WARPS_ACROSS * 32, STAGE_BYTES = (BM + BN) * BK * 2;
  static constexpr Geometry GEOMETRY{THREADS, BM, BN, STAGES * STAGE_BYTES};

  // PERMUTED reorders each 32 weight rows, so that a lane's accumulators are eight neighbouring outputs.
  template <int ROWS, bool PERMUTED>
  DEVICE static void load_tile(u32 target, Matrix<const bf16> source, int first_row, int step, int inputs) {
    const int column = step * BK + threadIdx.x % 8 * 8, bytes = max(0, min(8, inputs - column)) * 2;
#pragma unroll
    for (int pass = 0; pass < ROWS * 8 / THREADS; ++pass) {
      const int slot = pass * THREADS / 8 + threadIdx.x / 8;
      const int row = first_row + (PERMUTED ? slot / 32 * 32 + slot % 8 / 2 * 8 + slot % 32 / 8 * 2 + slot % 2 : slot);
      const bool inside = row < source.rows && bytes > 0;
      copy_async(target + swizzled(slot, threadIdx.x % 8 * 16), inside ? source[row] + column : source.data,
                 inside ? bytes : 0);
    }
  }

  // Where each of this thread's tile rows lies in the input.
  struct Pixels {
    short2 corners[BM * 8 / THREADS];
    DEVICE Pixels(const Window& window, int first_row) {
#pragma unroll
      for (int pass = 0; CONVOLUTION && pass < BM * 8 / THREADS; ++pass) {
        const int pixel = first_row + pass * THREADS / 8 + threadIdx.x / 8;
        corners[pass] = {short(pixel % window.row_width * window.stride),
                         short(pixel / window.row_width * window.stride)};
      }
    }
    DEVICE void load_tile(u32 target, const Window& window, Matrix<const bf16> source, int step) const {
      const int column = step * BK + threadIdx.x % 8 * 8, tap = column / window.channels,
                channel = column % window.channels;
      const int2 offset = window.offset(blockIdx.z, tap);
#pragma unroll
      for (int pass = 0; pass < BM * 8 / THREADS; ++pass) {
        const u32 x = corners[pass].x + offset.x, y = corners[pass].y + offset.y;
        const bool inside = tap < window.taps() && x < window.width && y < window.height;
        const u32 place = target + swizzled(pass * THREADS / 8 + threadIdx.x / 8, threadIdx.x % 8 * 16);
        copy_async(place, inside ? source[y * window.width + x] + channel : source.data, inside ? 16 : 0);
      }
    }
  };

  // A row past the end stays past the end.
  DEVICE static int output_row(const Window& window, int row) {
    if (!CONVOLUTION || !window.doubles) return row;
    const int line = row / window.width * 2 + blockIdx.z / 2;
    return (line * window.width + row % window.width) * 2 + blockIdx.z % 2;
  }

  DEVICE static void run(const Params& p) {
    const int first_tiles = ceil_div(p.gemms[0].output.rows, BM), second = blockIdx.x >= first_tiles;
    const Gemm& gemm = p.gemms[second];
    const int top = (blockIdx.x - second * first_tiles) * BM, left = blockIdx.y * BN, steps = ceil_div(p.inputs, BK);
    const int warp = warp_index(), lane = lane_index(), warp_top = warp / WARPS_ACROSS * WARP_ROWS,
              warp_left = warp % WARPS_ACROSS * 32;
    const auto stage = [](int step) { return shared_base() + step % STAGES * STAGE_BYTES; };
    const auto load_weights = [&](int step) {
      Matrix<const bf16> weight = gemm.weight;
      if constexpr (CONVOLUTION) weight.data += blockIdx.z * p.inputs;
      load_tile<BN, true>(stage(step) + BM * 128, weight, left, step, p.inputs);
    };
    const Pixels pixels(p.window, top);
    const auto load_inputs = [&](int step) {
      if constexpr (CONVOLUTION) pixels.load_tile(stage(step), p.window, gemm.input, step);
      else load_tile<BM, false>(stage(step), gemm.input, top, step, p.inputs);
    };
    const auto row_of = [&](int i) { return output_row(p.window, top + warp_top + 8 * i + lane / 4); };

    for (int step = 0; step < min(steps, STAGES - 1); ++step) load_weights(step);
    const Epilogue epilogue(p, gemm, left + warp_left + lane % 4 * 8);
    const float* gates[2 * SLABS];
#pragma unroll
    for (int i = 0; i < 2 * SLABS; ++i) gates[i] = Epilogue::gate_of(gemm, row_of(i));
    take_turn();
#pragma unroll
    for (int step = 0; step < STAGES - 1; ++step) {
      if (step < steps) load_inputs(step);
      copy_commit();
    }

    float sums[SLABS][16] = {};
    for (int step = 0; step < steps; ++step) {
      copy_wait<STAGES - 2>();
      __syncthreads();
      if (const int ahead = step + STAGES - 1; ahead < steps) load_weights(ahead), load_inputs(ahead);
      copy_commit();
#pragma unroll
      for (int byte = 0; byte < 128; byte += 32) {
        const auto address = [&](int row) { return stage(step) + swizzled(row + lane % 16, byte + lane / 16 * 16); };
        u32 a[4], w[2][4];
        load_fragment(w[0], address(BM + warp_left)), load_fragment(w[1], address(BM + warp_left + 16));
#pragma unroll
        for (int slab = 0; slab < SLABS; ++slab) {
          load_fragment(a, address(warp_top + 16 * slab));
#pragma unroll
          for (int j = 0; j < 4; ++j) mma(sums[slab] + 4 * j, a, w[j / 2][j % 2], w[j / 2][j % 2 + 2]);
        }
      }
    }

#pragma unroll
    for (int i = 0; i < 2 * SLABS; ++i) {
      Floats<8> row;
#pragma unroll
      for (int j = 0; j < 8; ++j) row[j] = sums[i / 2][j / 2 * 4 + i % 2 * 2 + j % 2];
      epilogue.finish(p, gemm, row_of(i), gates[i], row);
    }
  }
};

KERNEL(linear_mma_32x32, 1, LinearMma<32, 32, 16, 9>)
KERNEL(linear_mma_64x64, 4, LinearMma<64, 64, 32, 3>)
KERNEL(linear_mma_128x64, 2, LinearMma<128, 64, 64, 4>)
KERNEL(convolution_mma_128x32, 3, LinearMma<128, 32, 32, 3, true>)
KERNEL(convolution_mma_128x64, 3, LinearMma<128, 64, 64, 3, true>)
