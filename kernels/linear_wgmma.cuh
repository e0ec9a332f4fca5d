// Linear on Hopper. Persistent: one block per SM, in which one thread issues TMA loads and two warpgroups run wgmma.
// Both GEMMs of an op are tiles of one queue.
#pragma once
#include <type_traits>

#include "linear.cuh"
#include "ptx/barrier.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"
#include "quantise.cuh"
#include "rope.cuh"

// As in src/backend/ops/attention.rs.
struct HeadCodes {
  Matrix<e4m3> codes;
  float gains[2];  // before the unnormalised transform, for queries and for keys
};

struct WgmmaParams {
  struct {
    TensorMap input, weight, output;
  } maps[2];
  LinearParams op;
  RotateParams rotate;  // of a QKV GEMM
  HeadCodes head_codes;
};

enum Finish { PLAIN, GELU, GATED_UNIT, ROW_GATE, QUANTISED_GELU, ROTATED };

constexpr int TILE_ROWS = 128;

// The operand of a GEMM whose quantised rows have one scale each. Its sums stay in the tensor cores to the end.
enum class row_scaled_e4m3 : uint8_t {};

struct Tile {
  int gemm, top, left;
};

// A layout says where a tile's operands and results lie. This one is for plain matrices.
struct Matrices {
  static constexpr int RUN = 256;                        // a tile's outputs are neighbours in runs of this many
  static constexpr bool HALF_STEPS = false;              // whether the second half of every other step is zeros
  static constexpr int SHARED_BYTES = MAX_SHARED_BYTES;  // the most that the kernel takes; the rest is L1
  DEVICE static int output(const LinearParams&, int left, int tile_column) { return left + tile_column; }
  DEVICE static int rows(const LinearParams& op, int gemm) { return op.gemms[gemm].input.rows; }
  DEVICE static int steps(const LinearParams& op, int depth) { return ceil_div(op.inputs, depth); }
  // Calls `load(the input's box, the weights' column)` for each step of `depth` inputs.
  template <class Load>
  DEVICE static void for_each_step(const LinearParams& op, const Tile& tile, int depth, Load load) {
    // A box wholly outside its tensor loads slowly. Such a tile stores nothing, so any rows will do.
    const int top = tile.top < rows(op, tile.gemm) ? tile.top : 0;
#pragma unroll 1  // unrolled, it overflows the producer's registers
    for (int column = 0; column < op.inputs; column += depth) load(int2{column, top}, column);
  }
  DEVICE static int2 output_box(const LinearParams&, int column, int row) { return {column, row}; }
};

// A block computes 128 x BN tiles. The CLUSTER blocks of a cluster are stacked along the rows and share weights by
// multicast. With PINGPONG the warpgroups take whole tiles in turn, so one's epilogue hides behind the other's wgmma;
// otherwise each takes half the rows of every tile.
template <class Operand, int BN, int CLUSTER, bool PINGPONG, Finish FINISH, class Layout = Matrices>
struct LinearWgmma {
  using Params = WgmmaParams;
  static constexpr bool FP8 = sizeof(Operand) == 1, PROMOTED = std::is_same_v<Operand, e4m3>;
  static constexpr int BM = TILE_ROWS, BK = 128 / sizeof(Operand);
  static constexpr int SLABS = PINGPONG ? 2 : 1;  // a slab is one wgmma's 64 rows
  static constexpr int SUMS_PER_OUTPUT = FINISH == GATED_UNIT ? 2 : 1, OUT_COLS = BN / SUMS_PER_OUTPUT;
  // A warp stores boxes of 16 x BOX_COLS; narrower ones leave more registers to a large accumulator.
  static constexpr int BOX_COLS = OUT_COLS % 64 == 0 && SLABS * BN <= 256 ? 64 : OUT_COLS % 32 == 0 ? 32 : 16;
  static constexpr int BOX_BYTES = 16 * BOX_COLS * 2, STAGING_BYTES = 8 * 2 * BOX_BYTES, STAGE_BYTES = (BM + BN) * 128;
  using Loads = Ring<(Layout::SHARED_BYTES - STAGING_BYTES - 256) / STAGE_BYTES, STAGE_BYTES, CLUSTER>;
  static constexpr int STORE_COLS = FINISH == QUANTISED_GELU ? SCALE_BLOCK : BOX_COLS;
  static constexpr int WEIGHT_ROWS = BN / CLUSTER < Layout::RUN ? BN / CLUSTER : Layout::RUN;
  static constexpr int SHARED_BYTES = Loads::DATA_BYTES + STAGING_BYTES + Loads::BARRIER_BYTES;
  static constexpr Geometry GEOMETRY{384, BM, BN, SHARED_BYTES, CLUSTER, STORE_COLS, WEIGHT_ROWS};
  using Sums = float[SLABS][BN / 2];

  DEVICE static int row_tiles(const LinearParams& op, int gemm) {
    return ceil_div(Layout::rows(op, gemm), BM * CLUSTER);
  }
  DEVICE static int tile_count(const LinearParams& op) {
    return (row_tiles(op, 0) + row_tiles(op, 1)) * ceil_div(op.outputs, BN);
  }
  // This block's part of the cluster's tile `index`. Bands of 2048 rows keep one wave's operands in L2.
  DEVICE static Tile locate(const LinearParams& op, int index) {
    constexpr int BAND = 2048 / (BM * CLUSTER);
    const int across = ceil_div(op.outputs, BN), gemm = index >= row_tiles(op, 0) * across;
    index -= gemm * row_tiles(op, 0) * across;
    const int first = index / (BAND * across) * BAND, within = index % (BAND * across),
              height = min(BAND, row_tiles(op, gemm) - first);
    return {gemm, ((first + within % height) * CLUSTER + int(blockIdx.x % CLUSTER)) * BM, within / height * BN};
  }

  DEVICE static void produce(const Params& p, const Loads& ring) {
    const int share = blockIdx.x % CLUSTER * (BN / CLUSTER);  // the weight rows that this block fetches for all
    u32 load = 0;
    for (int index = blockIdx.x / CLUSTER; index < tile_count(p.op); index += gridDim.x / CLUSTER) {
      const Tile tile = locate(p.op, index);
      Layout::for_each_step(p.op, tile, BK, [&](auto input_box, int column) {
        ring.acquire(load);
        tma_load(ring.slot(load), ring.full(load), p.maps[tile.gemm].input, input_box);
#pragma unroll
        for (int row = 0; row < BN / CLUSTER; row += WEIGHT_ROWS)
          tma_load<CLUSTER>(ring.slot(load) + (BM + share + row) * 128, ring.full(load), p.maps[tile.gemm].weight,
                            int2{column, Layout::output(p.op, tile.left, share + row)});
        ++load;
      });
    }
    ring.drain(load);
  }

  // Multiplies the first BYTES of each row of a stage.
  template <int BYTES>
  DEVICE static void multiply_step(const Loads& ring, u32 load, int step, int first_row, Sums& sums) {
    ring.wait(load);
    const Descriptor a = k_major(ring.slot(load) + first_row * 128), w = k_major(ring.slot(load) + BM * 128);
    wgmma_fence();
#pragma unroll
    for (int byte = 0; byte < BYTES; byte += 32)
#pragma unroll
      for (int slab = 0; slab < SLABS; ++slab)
        wgmma<Operand>(sums[slab], a + (slab * 64 * 128 + byte), w + byte, step > 0 || byte > 0);
    wgmma_commit();
    wgmma_wait<1>();  // the previous step has finished, and this one keeps the tensor cores busy
    if (step > 0) ring.release(load - 1);
  }

  // Returns with the last step still running.
  DEVICE static void multiply(const Loads& ring, u32 load, int steps, int first_row, Sums& sums) {
    int step = 0;
#pragma unroll 1
    do {
      multiply_step<128>(ring, load++, step, first_row, sums);
      if constexpr (Layout::HALF_STEPS) multiply_step<64>(ring, load++, ++step, first_row, sums);
    } while (++step < steps);
  }

  // The tensor cores add e4m3 products with so few bits that long sums come out low. So each step starts from zero and
  // is added in f32, times its rows' scales, while the other warpgroup's step runs.
  DEVICE static void multiply_promoted(const Loads& ring, u32 load, int steps, int first_row,
                                       const QuantisedRows& input, int top, Sums& sums) {
    static_assert(BK == SCALE_BLOCK && !PINGPONG);
    constexpr int PART = BN > 192 ? BN / 2 : BN;  // the columns for which registers can hold a second accumulator
    const auto scales_of = [&](int half) {
      return input.scales(min(top + 8 * half + lane_index() / 4, input.codes.rows - 1));
    };
    const float *upper = scales_of(0), *lower = scales_of(1);
    float2 next = {upper[0], lower[0]};
#pragma unroll
    for (int i = 0; i < BN / 2; ++i) sums[0][i] = 0;
#pragma unroll 1
    for (int step = 1; step <= steps; ++step, ++load) {
      const float2 scales = next;
      if (step < steps) next = {upper[step], lower[step]};
      ring.wait(load);
      const Descriptor a = k_major(ring.slot(load) + first_row * 128), w = k_major(ring.slot(load) + BM * 128);
#pragma unroll
      for (int left = 0; left < BN; left += PART) {
        float partial[PART / 2];
        wgmma_fence();
#pragma unroll
        for (int byte = 0; byte < 128; byte += 32) wgmma<Operand>(partial, a + byte, w + (left * 128 + byte), byte > 0);
        wgmma_commit();
        wgmma_wait<0>(), pin(partial);
        if (left + PART == BN) ring.release(load);
#pragma unroll
        for (int i = 0; i < PART / 2; ++i) sums[0][left / 2 + i] += partial[i] * (i / 2 % 2 ? scales.y : scales.x);
        pin(sums[0]);
      }
    }
  }

  // Reads the lane's two columns of the group of eight number `group`, counted from `left`.
  struct Pairs {
    int left, lane, last;
    DEVICE Pairs(const LinearParams& op, int left) : left(left), lane(lane_index()), last((op.outputs - 1) & ~1) {}
    DEVICE float2 operator()(const float* vector, int group) const {
      return *reinterpret_cast<const float2*>(vector + min(left + 8 * group + lane % 4 * 2, last));
    }
  };

  // The bias of such a pair, and the scale of its e4m3 weights unless scale_both has applied that.
  struct Affine {
    float2 scale, bias;
    DEVICE static Affine of(const Gemm& gemm, const Pairs& pair_of, int group) {
      return {PROMOTED ? pair_of(gemm.scale.data, group) : float2{1, 1},
              gemm.bias ? pair_of(gemm.bias.data, group) : float2{}};
    }
    DEVICE float2 operator()(const float* sums) const {
      return {sums[0] * scale.x + bias.x, sums[1] * scale.y + bias.y};
    }
  };

  // One warp sends its own 16 rows of each slab through two staging boxes, so no block-wide barrier is needed.
  DEVICE static void store_box(const Params& p, const Tile& tile, int column, int row,
                               const u32 (&packed)[BOX_COLS / 16][4], u32 staging, u32& boxes) {
    const int lane = lane_index();
    const u32 target = staging + boxes++ % 2 * BOX_BYTES;
    tma_store_wait<1>();
    __syncwarp();
#pragma unroll
    for (int j = 0; j < BOX_COLS / 16; ++j)
      store_fragment(target + swizzled<BOX_COLS * 2>(lane % 16, j * 32 + lane / 16 * 16), packed[j]);
    fence_async_proxy();
    __syncwarp();
    if (elect_one()) {
      const auto box = Layout::output_box(p.op, column, row);
      if (p.op.accumulate) tma_add(target, p.maps[tile.gemm].output, box);
      else tma_store(target, p.maps[tile.gemm].output, box);
      tma_store_commit();
    }
  }

  DEVICE static void finish(const Params& p, const Tile& tile, int top, const Sums& sums,
                            const int (&gate_rows)[2 * SLABS], u32 staging, u32& boxes) {
    const Gemm& gemm = p.op.gemms[tile.gemm];
    const Pairs pair_of(p.op, tile.left);
#pragma unroll
    for (int box = 0; box < OUT_COLS / BOX_COLS; ++box) {
      constexpr int GROUPS = BOX_COLS / 8 * SUMS_PER_OUTPUT;
      Affine columns[GROUPS];
#pragma unroll
      for (int j = 0; j < GROUPS; ++j) columns[j] = Affine::of(gemm, pair_of, box * GROUPS + j);
#pragma unroll
      for (int slab = 0; slab < SLABS; ++slab) {
        const auto biased = [&](int j, int half) { return columns[j](sums[slab] + 4 * (box * GROUPS + j) + 2 * half); };
        u32 packed[BOX_COLS / 16][4];
#pragma unroll
        for (int i = 0; i < BOX_COLS / 4; ++i) {
          float2 value = biased(i / 2 * SUMS_PER_OUTPUT, i % 2);
          if constexpr (FINISH == GELU) value = {gelu_tanh(value.x), gelu_tanh(value.y)};
          if constexpr (FINISH == GATED_UNIT) {
            const float2 up = biased(i / 2 * 2 + 1, i % 2);
            value = {silu(value.x) * up.x, silu(value.y) * up.y};
          }
          if constexpr (FINISH == ROW_GATE) {
            const float2 gate = pair_of(gemm.gate.table[gate_rows[2 * slab + i % 2]], box * GROUPS + i / 2);
            value = {value.x * gate.x, value.y * gate.y};
          }
          packed[i / 4][i % 4] = pack_bf16(value.x, value.y);
        }
        store_box(p, tile, tile.left / SUMS_PER_OUTPUT + box * BOX_COLS, top + slab * 64, packed, staging, boxes);
      }
    }
  }

  // Like finish for one slab, with a box for each block of scales.
  DEVICE static void finish_quantised(const Params& p, const Tile& tile, int top, const float (&sums)[BN / 2],
                                      u32 staging, u32& boxes) {
    static_assert(BN % SCALE_BLOCK == 0 && BOX_BYTES == 16 * SCALE_BLOCK);
    const Gemm& gemm = p.op.gemms[tile.gemm];
    const Pairs pair_of(p.op, tile.left);
    const QuantisedRows output{gemm.output.as<e4m3>(), p.op.outputs};
#pragma unroll
    for (int left = 0; left < BN; left += SCALE_BLOCK) {
      const int column = tile.left + left;
      if (column >= output.width) break;
      float values[SCALE_BLOCK / 2];
#pragma unroll
      for (int i = 0; i < SCALE_BLOCK / 4; ++i) {
        const float2 value = Affine::of(gemm, pair_of, left / 8 + i / 2)(sums + left / 2 + 2 * i);
        const bool inside = column + i / 2 * 8 < output.width;
        values[2 * i] = gelu_tanh(inside ? value.x : 0), values[2 * i + 1] = gelu_tanh(inside ? value.y : 0);
      }
      const u32 target = staging + boxes++ % 2 * BOX_BYTES;
      tma_store_wait<1>();
      __syncwarp();
      store_scales(output, top, output.codes.rows - top, column / SCALE_BLOCK, stage_quantised(target, values));
      fence_async_proxy();
      __syncwarp();
      if (elect_one()) tma_store(target, p.maps[tile.gemm].output, int2{column, top}), tma_store_commit();
    }
  }

  DEVICE static void consume(const Params& p, const Loads& ring, int warp, u32 staging) {
    const int group = warp / 4, first_row = PINGPONG ? 0 : group * 64, lane = lane_index();
    const int steps = Layout::steps(p.op, BK), tiles = tile_count(p.op), stride = gridDim.x / CLUSTER;
    u32 boxes = 0;
    for (int turn = PINGPONG ? group : 0, index; (index = blockIdx.x / CLUSTER + turn * stride) < tiles;
         turn += SLABS) {
      const Tile tile = locate(p.op, index);
      const Gemm& gemm = p.op.gemms[tile.gemm];
      const int top = tile.top + first_row + warp % 4 * 16;
      // The epilogue's vectors come to L1 while the GEMMs run.
      const int ahead = min(Layout::output(p.op, tile.left, 8 * lane), p.op.outputs - 1);
      if (gemm.bias) prefetch_l1(gemm.bias.data + ahead);
      if (FP8) prefetch_l1(gemm.scale.data + ahead);
      int gate_rows[2 * SLABS] = {};
      if constexpr (FINISH == ROW_GATE) {
#pragma unroll
        for (int i = 0; i < 2 * SLABS; ++i)
          if (gemm.gate.index)
            gate_rows[i] = *gemm.gate.index[min(top + i / 2 * 64 + i % 2 * 8 + lane / 4, gemm.input.rows - 1)];
        prefetch_l1(gemm.gate.table[gate_rows[0]] + ahead);
      }
      if constexpr (FINISH == ROTATED) Layout::prefetch(p, tile, top);

      Sums sums;
      const QuantisedRows input{gemm.input.as<e4m3>(), p.op.inputs};
      if constexpr (PROMOTED) {
        multiply_promoted(ring, turn * steps, steps, first_row, input, top, sums);
      } else {
        float row_scales[2 * SLABS];
#pragma unroll
        for (int i = 0; FP8 && i < 2 * SLABS; ++i)
          row_scales[i] = *input.scales(min(top + i / 2 * 64 + i % 2 * 8 + lane / 4, gemm.input.rows - 1));
        if (PINGPONG && turn > 0) barrier_sync(1 + group, 256);
        multiply(ring, turn * steps, steps, first_row, sums);
        if (PINGPONG && index + stride < tiles) barrier_arrive(2 - group, 256);
        wgmma_wait<0>();
        ring.release((turn + 1) * steps - 1);
#pragma unroll
        for (int slab = 0; slab < SLABS; ++slab) pin(sums[slab]);
        if constexpr (FP8) scale_both(p.op, tile, row_scales, sums);
        else if (gemm.scale) scale_columns(p.op, gemm, tile.left, sums);
      }
      if constexpr (FINISH == QUANTISED_GELU) {
#pragma unroll
        for (int slab = 0; slab < SLABS; ++slab) finish_quantised(p, tile, top + 64 * slab, sums[slab], staging, boxes);
      } else if constexpr (FINISH == ROTATED) {
        Layout::template finish<LinearWgmma>(p, tile, top, sums, staging, boxes);
      } else {
        finish(p, tile, top, sums, gate_rows, staging, boxes);
      }
    }
    tma_store_wait<0>();  // shared memory must outlive the stores that read it
  }

  // The loads are volatile, or ptxas would issue all of them first and spill the sums.
  DEVICE static void scale_both(const LinearParams& op, const Tile& tile, const float (&rows)[2 * SLABS], Sums& sums) {
#pragma unroll
    for (int group = 0; group < BN / 8; ++group) {
      const int column = min(Layout::output(op, tile.left, 8 * group) + lane_index() % 4 * 2, op.outputs - 2);
      const volatile float* pair = op.gemms[tile.gemm].scale.data + column;
      const float columns[2] = {pair[0], pair[1]};
#pragma unroll
      for (int i = 0; i < 4 * SLABS; ++i) sums[i / 4][4 * group + i % 4] *= rows[i / 2] * columns[i % 2];
    }
  }

  DEVICE static void scale_columns(const LinearParams& op, const Gemm& gemm, int left, Sums& sums) {
#pragma unroll
    for (int i = 0; i < BN / 2; ++i) {
      const float scale = *(const volatile float*)(gemm.scale.data + min(Layout::output(op, left, i / 4 * 8) +
                                                                             lane_index() % 4 * 2 + i % 2,
                                                                         op.outputs - 1));
#pragma unroll
      for (int slab = 0; slab < SLABS; ++slab) sums[slab][i] *= scale;
    }
  }

  DEVICE static void run(const Params& p) {
    const u32 staging = shared_base() + Loads::DATA_BYTES;
    const Loads ring{shared_base(), staging + STAGING_BYTES};
    const int warp = warp_index();
    if (threadIdx.x == 0) prefetch(p.maps[0].input), prefetch(p.maps[0].weight), prefetch(p.maps[0].output);
    ring.init(PINGPONG ? 4 : 8);
    take_turn();
    if (warp < 4) {
      shrink_registers<24>();
      if (warp == 0 && elect_one()) produce(p, ring);
    } else {
      grow_registers<240>();
      consume(p, ring, warp - 4, staging + (warp - 4) * 2 * BOX_BYTES);
    }
  }
};

#define TILE(name, ...)                                          \
  KERNEL(name##_plain, 1, LinearWgmma<__VA_ARGS__, PLAIN>)       \
  KERNEL(name##_gelu, 1, LinearWgmma<__VA_ARGS__, GELU>)         \
  KERNEL(name##_swiglu, 1, LinearWgmma<__VA_ARGS__, GATED_UNIT>) \
  KERNEL(name##_gate, 1, LinearWgmma<__VA_ARGS__, ROW_GATE>)
