// The MMDiT's QKV GEMM, with QK norm and RoPE in its epilogue: heads of 128 with adjacent pairs, and no groups.
#include "linear_wgmma.cuh"

// Walsh-Hadamard, unnormalised.
template <int N> DEVICE void hadamard(float (&values)[N]) {
#pragma unroll
  for (int distance = 1; distance < N; distance *= 2)
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (i & distance) continue;
      const float low = values[i], high = values[i + distance];
      values[i] = low + high, values[i + distance] = low - high;
    }
}

// A norm needs a whole head in one tile, and tiles of 192 are the fastest. So a tile is a query or key head and then
// half a value head, of which there are just as many. With CODES, queries and keys are written as HeadCodes.
// With PREFETCH, a tile's 64 KB of rotations come to L1 while its GEMM runs, and a stage of the ring makes room for
// them.
template <bool CODES, bool PREFETCH> struct HeadTiles : Matrices {
  static constexpr int SIZE = 128, COLUMNS = SIZE + SIZE / 2, RUN = 32;
  static constexpr int SHARED_BYTES = PREFETCH ? 195 * 1024 : MAX_SHARED_BYTES;

  DEVICE static int output(const LinearParams& op, int left, int tile_column) {
    const int head = u32(left) / COLUMNS;
    return tile_column < SIZE ? head * SIZE + tile_column : op.outputs / 3 * 2 + head * (SIZE / 2) + tile_column - SIZE;
  }

  // The rotation's rows are those of both GEMMs, end to end.
  DEVICE static int qkv_row(const LinearParams& op, const Tile& tile, int row) {
    return tile.gemm * rows(op, 0) + min(row, rows(op, tile.gemm) - 1);
  }
  DEVICE static bool has_queries(const WgmmaParams& p, const Tile& tile) {
    return tile.left < p.rotate.query_heads * COLUMNS;
  }
  DEVICE static const float* norm_weights(const WgmmaParams& p, const Tile& tile, int qkv_row) {
    return p.rotate.norm[qkv_row] + (has_queries(p, tile) ? 0 : SIZE);
  }
  DEVICE static void prefetch(const WgmmaParams& p, const Tile& tile, int top) {
    prefetch_l1(norm_weights(p, tile, qkv_row(p.op, tile, top)) + 4 * lane_index());
    if constexpr (PREFETCH) {
      constexpr int SECTOR = 32 / sizeof(float);
      const float* turns = p.rotate.rotations[qkv_row(p.op, tile, top + lane_index() / 2)] + lane_index() % 2 * SECTOR;
#pragma unroll
      for (int column = 0; column < SIZE; column += 2 * SECTOR) prefetch_l1(turns + column);
    }
  }

  // For one of a lane's two rows of a slab. Its pairs lie four sums apart, and the lanes of a quad share the head.
  struct Rotation {
    const float2 *weights, *turns;
    float inverse;

    DEVICE static Rotation of(const WgmmaParams& p, const Tile& tile, int row, const float* sums) {
      const int place = qkv_row(p.op, tile, row), quarter = lane_index() % 4;
      float squares = 0;
#pragma unroll
      for (int i = 0; i < SIZE / 2; i += 4) squares = fmaf(sums[i + 1], sums[i + 1], fmaf(sums[i], sums[i], squares));
      return {reinterpret_cast<const float2*>(norm_weights(p, tile, place)) + quarter,
              reinterpret_cast<const float2*>(p.rotate.rotations[place]) + quarter,
              inverse_rms(lane_sum<4>(squares), SIZE, p.rotate.epsilon)};
    }
    DEVICE void apply(int group, float2& pair) const {
      const float2 weight = weights[4 * group], angle = turns[4 * group];
      pair = {pair.x * inverse * weight.x, pair.y * inverse * weight.y};
      turn(pair.x, pair.y, angle.x, angle.y);
    }
  };

  // A lane's share of a row is one group of the transform and one sector of memory, so it needs no shuffle or staging.
  DEVICE static void store_codes(const WgmmaParams& p, const Tile& tile, int row, const float* sums) {
    constexpr int GROUP = SIZE / 4;
    Rotation rotation = Rotation::of(p, tile, row, sums);
    rotation.inverse *= p.head_codes.gains[has_queries(p, tile) ? 0 : 1];
    float values[GROUP];
#pragma unroll
    for (int i = 0; i < GROUP / 2; ++i) {
      float2 pair = {sums[4 * i], sums[4 * i + 1]};
      rotation.apply(i, pair);
      values[2 * i] = pair.x, values[2 * i + 1] = pair.y;
    }
    hadamard(values);
    const auto four = [&](int i) {
      return pack_e4m3(values[i], values[i + 1]) | pack_e4m3(values[i + 2], values[i + 3]) << 16;
    };
    e4m3* target = p.head_codes.codes[qkv_row(p.op, tile, row)] + output(p.op, tile.left, lane_index() % 4 * GROUP);
#pragma unroll
    for (int i = 0; i < GROUP; i += 16)
      if (row < rows(p.op, tile.gemm))
        *reinterpret_cast<uint4*>(target + i) = {four(i), four(i + 4), four(i + 8), four(i + 12)};
  }

  // Applies the scale and the bias to the tile's columns from FIRST to END of one slab.
  template <class Kernel, int FIRST, int END>
  DEVICE static void add_bias(const WgmmaParams& p, const Tile& tile, float (&sums)[COLUMNS / 2]) {
    const typename Kernel::Pairs pair_of(p.op, output(p.op, tile.left, FIRST));
#pragma unroll
    for (int group = 0; group < (END - FIRST) / 8; ++group) {
      const auto affine = Kernel::Affine::of(p.op.gemms[tile.gemm], pair_of, group);
      float* four = sums + FIRST / 2 + 4 * group;
      const float2 upper = affine(four), lower = affine(four + 2);
      four[0] = upper.x, four[1] = upper.y, four[2] = lower.x, four[3] = lower.y;
    }
  }

  // Finishes those columns in bf16.
  template <class Kernel, int FIRST, int END> DEVICE static void finish_part(const WgmmaParams& p, const Tile& tile,
                                                                             int top, float (&sums)[COLUMNS / 2],
                                                                             u32 staging, u32& boxes) {
    const int left = output(p.op, tile.left, FIRST);
    add_bias<Kernel, FIRST, END>(p, tile, sums);
    Rotation rotations[2];
#pragma unroll
    for (int half = 0; FIRST == 0 && half < 2; ++half)
      rotations[half] = Rotation::of(p, tile, top + 8 * half + lane_index() / 4, sums + 2 * half);
#pragma unroll
    for (int column = FIRST; column < END; column += Kernel::BOX_COLS) {
      u32 packed[Kernel::BOX_COLS / 16][4];
#pragma unroll
      for (int i = 0; i < Kernel::BOX_COLS / 4; ++i) {
        float2 pair = {sums[column / 2 + 2 * i], sums[column / 2 + 2 * i + 1]};
        if (FIRST == 0) rotations[i % 2].apply(column / 8 + i / 2, pair);
        packed[i / 4][i % 4] = pack_bf16(pair.x, pair.y);
      }
      Kernel::store_box(p, tile, left + column - FIRST, top, packed, staging, boxes);
    }
  }

  // The values go first, and leave their registers to the rotation.
  template <class Kernel> DEVICE static void finish(const WgmmaParams& p, const Tile& tile, int top,
                                                    typename Kernel::Sums& sums, u32 staging, u32& boxes) {
#pragma unroll
    for (int slab = 0; slab < Kernel::SLABS; ++slab)
      finish_part<Kernel, SIZE, COLUMNS>(p, tile, top + 64 * slab, sums[slab], staging, boxes);
#pragma unroll
    for (int slab = 0; slab < Kernel::SLABS; ++slab) {
      if constexpr (CODES) {
        add_bias<Kernel, 0, SIZE>(p, tile, sums[slab]);
#pragma unroll
        for (int half = 0; half < 2; ++half)
          store_codes(p, tile, top + 64 * slab + 8 * half + lane_index() / 4, sums[slab] + 2 * half);
      } else {
        finish_part<Kernel, 0, SIZE>(p, tile, top + 64 * slab, sums[slab], staging, boxes);
      }
    }
  }
};

template <class Operand, int CLUSTER, bool CODES, bool PREFETCH = false, class Layout = HeadTiles<CODES, PREFETCH>>
using Qkv = LinearWgmma<Operand, Layout::COLUMNS, CLUSTER, !std::is_same_v<Operand, e4m3>, ROTATED, Layout>;

KERNEL(qkv_wgmma_192x1, 1, Qkv<bf16, 1, false>)
KERNEL(qkv_wgmma_192x2, 1, Qkv<bf16, 2, false>)
KERNEL(qkv_fp8_wgmma_192x1, 1, Qkv<e4m3, 1, false>)
KERNEL(qkv_fp8_wgmma_192x2, 1, Qkv<e4m3, 2, false>)
KERNEL(qkv_fp8_wgmma_192x1_codes, 1, Qkv<e4m3, 1, true>)
KERNEL(qkv_fp8_wgmma_192x2_codes, 1, Qkv<e4m3, 2, true>)
KERNEL(qkv_fp8_wgmma_192x2_prefetch, 1, Qkv<e4m3, 2, false, true>)
KERNEL(qkv_fp8_wgmma_192x2_prefetch_codes, 1, Qkv<e4m3, 2, true, true>)
KERNEL(qkv_fp8_wgmma_row_scale_192x2, 1, Qkv<row_scaled_e4m3, 2, false>)
KERNEL(qkv_fp8_wgmma_row_scale_192x2_codes, 1, Qkv<row_scaled_e4m3, 2, true>)
