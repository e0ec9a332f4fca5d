// The difference of two matrices and each row's L1 norm of it, for the step cache. A warp takes one row.
#include "kernel.cuh"

struct Difference {
  struct Params {
    Matrix<const bf16> minuend, subtrahend;
    Matrix<bf16> output;
    Matrix<float> norms;
    int width;
  };
  static constexpr Geometry GEOMETRY{256, 8};

  DEVICE static void run(const Params& p) {
    const int row = blockIdx.x * GEOMETRY.tile_rows + warp_index();
    take_turn();
    if (row >= p.output.rows) return;
    float norm = 0;
    for (int column = 8 * lane_index(); column < p.width; column += 8 * 32) {
      auto values = Floats<8>::load(p.minuend[row] + column);
      const auto others = Floats<8>::load(p.subtrahend[row] + column);
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] -= others[i], norm += fabsf(values[i]);
      values.store(p.output[row] + column);
    }
    norm = lane_sum<32>(norm);
    if (lane_index() == 0) *p.norms[row] = norm;
  }
};

KERNEL(difference, 1, Difference)
