// The MMDiT's QKV product, with QK norm and RoPE in its epilogue: heads of 128 with adjacent pairs, and no groups.
#include "linear_wgmma.cuh"

// A norm needs a whole head in one tile, and tiles of 192 are the fastest. So a tile is a query or key head and then
// half a value head, of which there are just as many.
struct HeadTiles : Matrices {
  static constexpr int SIZE = 128, COLUMNS = SIZE + SIZE / 2, RUN = 32;

  DEVICE static int output(const LinearParams& op, int left, int tile_column) {
    const int head = u32(left) / COLUMNS;
    return tile_column < SIZE ? head * SIZE + tile_column : op.outputs / 3 * 2 + head * (SIZE / 2) + tile_column - SIZE;
  }

  // The rotation's rows are those of both products, end to end.
  DEVICE static int qkv_row(const LinearParams& op, const Tile& tile, int row) {
    return tile.product * rows(op, 0) + min(row, rows(op, tile.product) - 1);
  }
  DEVICE static const float* norm_weights(const WgmmaParams& p, const Tile& tile, int qkv_row) {
    return p.rotate.norm[qkv_row] + (tile.left < p.rotate.query_heads * COLUMNS ? 0 : SIZE);
  }
  DEVICE static void prefetch_norm(const WgmmaParams& p, const Tile& tile, int top) {
    prefetch_l1(norm_weights(p, tile, qkv_row(p.op, tile, top)) + 4 * lane_index());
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

  // Finishes the tile's columns from FIRST to END of one slab.
  template <class Kernel, int FIRST, int END> DEVICE static void finish_part(const WgmmaParams& p, const Tile& tile,
                                                                             int top, float (&sums)[COLUMNS / 2],
                                                                             u32 staging, u32& boxes) {
    const int left = output(p.op, tile.left, FIRST);
    const typename Kernel::Pairs pair_of(p.op, left);
#pragma unroll
    for (int group = 0; group < (END - FIRST) / 8; ++group) {
      const auto affine = Kernel::Affine::of(p.op.products[tile.product], pair_of, group);
      float* four = sums + FIRST / 2 + 4 * group;
      const float2 upper = affine(four), lower = affine(four + 2);
      four[0] = upper.x, four[1] = upper.y, four[2] = lower.x, four[3] = lower.y;
    }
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
    for (int slab = 0; slab < Kernel::SLABS; ++slab)
      finish_part<Kernel, 0, SIZE>(p, tile, top + 64 * slab, sums[slab], staging, boxes);
  }
};

KERNEL(qkv_wgmma_192x1, 1, LinearWgmma<bf16, HeadTiles::COLUMNS, 1, true, ROTATED, HeadTiles>)
KERNEL(qkv_wgmma_192x2, 1, LinearWgmma<bf16, HeadTiles::COLUMNS, 2, true, ROTATED, HeadTiles>)
KERNEL(qkv_fp8_wgmma_192x1, 1, LinearWgmma<e4m3, HeadTiles::COLUMNS, 1, false, ROTATED, HeadTiles>)
KERNEL(qkv_fp8_wgmma_192x2, 1, LinearWgmma<e4m3, HeadTiles::COLUMNS, 2, false, ROTATED, HeadTiles>)
