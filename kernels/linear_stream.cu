// Linear for decoding: few rows, bound by the weights' trip from memory. Weights go straight to registers and
// through the tensor cores as the A operand, so one row and sixteen cost the same and give the same bits.
#include "linear.cuh"
#include "ptx/e4m3.cuh"
#include "ptx/mma.cuh"

// What a variant does besides. Only MMA_SQUARES changes any bit.
enum Options {
  WHOLE_LINES = 1,  // a load brings its whole 128-byte line to L2
  NEXT_SWEEP = 2,   // the sweep after the one in flight comes to L2
  NEXT_GEMM = 4,    // the last blocks bring the first sweep of the next GEMM's first blocks to L2
  MMA_SQUARES = 8,  // the tensor cores add up the norm's squares
};

template <bool WHOLE_LINE> DEVICE uint4 load_once(const void* source) {
  uint4 r;
#define LOAD_ONCE(hint)                                                           \
  asm volatile("ld.global.L1::no_allocate" hint ".v4.u32 {%0, %1, %2, %3}, [%4];" \
               : "=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w)                       \
               : "l"(source)                                                      \
               : "memory")
  if constexpr (WHOLE_LINE) LOAD_ONCE(".L2::128B");
  else LOAD_ONCE("");
  return r;
}

// Brings up to `most` bytes of a row, from byte `first` on, to L2. Only Hopper has the instruction.
DEVICE void prefetch_row(const void* row, int row_bytes, int first, int most) {
#if __CUDA_ARCH__ >= 900
  const int bytes = min(row_bytes - first, most) & ~15;
  if (bytes > 0)
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(static_cast<const char*>(row) + first), "r"(bytes));
#endif
}

// The first `count` of eight elements, then zeros. What follows a row of activations may be NaN.
DEVICE uint4 keep_first(uint4 eight, int count) {
  const auto mask = [&](int pair) { return count > 2 * pair + 1 ? ~0u : count > 2 * pair ? 0xffffu : 0u; };
  return {eight.x & mask(0), eight.y & mask(1), eight.z & mask(2), eight.w & mask(3)};
}

// Eight of the weights that one load brought, as bf16.
template <class Weight> DEVICE uint4 eight_of(uint4 loaded, int part) {
  if constexpr (sizeof(Weight) == 2) return loaded;
  const u32 first = part ? loaded.z : loaded.x, second = part ? loaded.w : loaded.y;
  return {widen_e4m3<0>(first), widen_e4m3<1>(first), widen_e4m3<0>(second), widen_e4m3<1>(second)};
}

DEVICE uint4 weigh(uint4 eight, const u32 (&factors)[4]) {
  return {multiply_bf16(eight.x, factors[0]), multiply_bf16(eight.y, factors[1]), multiply_bf16(eight.z, factors[2]),
          multiply_bf16(eight.w, factors[3])};
}

// The sum of the squares of a row's inputs, of which each lane of a quad has eight at a time.
template <bool MMA> struct Squares {
  float sums[MMA ? 8 : 1] = {};

  DEVICE void add(uint4 eight) {
    if constexpr (MMA) {
      // The rows times their own transpose have the squares on the diagonal. As A, the inputs need not move: the
      // upper half of the first product has half of the squares, and the lower half of the second has the rest.
      const u32 rows[4] = {eight.x, eight.y, eight.z, eight.w};
      mma(sums, rows, eight.x, eight.z), mma(sums + 4, rows, eight.y, eight.w);
    } else {
      const auto pair = [&](float2 x) { sums[0] = fmaf(x.y, x.y, fmaf(x.x, x.x, sums[0])); };
      pair(unpack_bf16(eight.x)), pair(unpack_bf16(eight.y)), pair(unpack_bf16(eight.z)), pair(unpack_bf16(eight.w));
    }
  }
  DEVICE float total() const {
    if constexpr (!MMA) return lane_sum<4>(sums[0]);
    else {
      const int row = lane_index() / 4;
      return __shfl_sync(ALL_LANES, row % 2 ? sums[1] + sums[7] : sums[0] + sums[6], 4 * row + row / 2);
    }
  }
};

struct StreamParams {
  LinearParams op;
  Matrix<const float> norm_weights;
  Matrix<const char> next_weights;  // its stride is in bytes
  float epsilon;
  int resident_blocks;  // that the card runs at once
};

// A block computes 16 outputs for 8 * OCTETS rows; the blocks of further rows come next, and find those weights in L2.
// Its warps take turns along the inputs, 128 bytes of a row each.
// A GEMM does not care in which order it meets the inputs, so a lane's 16 bytes serve as two fragments just as they
// lie.
// NORMED puts an RMS norm first. Its weights multiply the inputs as they pass, and its divisor, which is known only
// once they all have, divides the sums.
template <class Weight, int OCTETS, bool NORMED, int OPTIONS> struct LinearStream {
  using Params = StreamParams;
  static constexpr int PER_LOAD = 16 / sizeof(Weight), PARTS = PER_LOAD / 8;
  static constexpr int WARPS = 8, IN_FLIGHT = 8 / OCTETS / PARTS, SWEEP = WARPS * IN_FLIGHT * 4 * PER_LOAD;
  static constexpr int STEPS = IN_FLIGHT * PARTS;  // of a sweep, each with eight inputs to a lane
  static constexpr int SQUARES = 16;               // the column of a row's partial sums that has its squares
  static constexpr int SWEEP_BYTES = SWEEP * sizeof(Weight);
  static constexpr Geometry GEOMETRY{32 * WARPS, 8 * OCTETS, 16};

  DEVICE static int column(int step) {
    const int load = step / PARTS;
    return (load / 2 * WARPS * 8 + load % 2 * 4) * PER_LOAD + step % PARTS * 8;
  }

  // The last block stands for the next GEMM's first, and so on for one wave.
  DEVICE static void prefetch_next_gemm(const Params& params) {
    const int block = gridDim.x - 1 - blockIdx.x, row = 16 * block + threadIdx.x;
    if (threadIdx.x < 16 && block < params.resident_blocks && row < params.next_weights.rows)
      prefetch_row(params.next_weights[row], params.next_weights.stride, 0, SWEEP_BYTES);
  }

  DEVICE static void run(const Params& params) {
    const LinearParams& p = params.op;
    __shared__ __align__(16) float partial[WARPS][16][20];  // [row][output], padded against bank conflicts
    const Gemm& gemm = p.gemms[blockIdx.y];
    const int warp = warp_index(), lane = lane_index(),
              row_tiles = ceil_div(max(p.gemms[0].input.rows, p.gemms[1].input.rows), 8 * OCTETS);
    const int top = blockIdx.x % row_tiles * 8 * OCTETS, first_output = blockIdx.x / row_tiles * 16;
    // Columns are counted from the lane's first of the sweep, so that every load is a pointer and a constant.
    const int first = (8 * warp + lane % 4) * PER_LOAD;
    int columns_left = p.inputs - first;
    const Weight* weight_rows[2];
    const bf16* input_rows[OCTETS];
#pragma unroll
    for (int i = 0; i < 2; ++i)
      weight_rows[i] = gemm.weight.as<const Weight>()[min(first_output + 8 * i + lane / 4, p.outputs - 1)] + first;
#pragma unroll
    for (int i = 0; i < OCTETS; ++i) input_rows[i] = gemm.input[top + 8 * i + lane / 4] + first;

    uint4 weights[IN_FLIGHT][2];
    const auto request = [&](int sweeps_ahead, int i) {
      const int at = sweeps_ahead * SWEEP + column(i * PARTS);
#pragma unroll
      for (int half = 0; half < 2; ++half)
        weights[i][half] = at < columns_left ? load_once<bool(OPTIONS & WHOLE_LINES)>(weight_rows[half] + at) : uint4{};
    };
    const auto prefetch_sweep = [&](int sweep) {
      if (OPTIONS & NEXT_SWEEP && threadIdx.x < 16)
        prefetch_row(gemm.weight.as<const Weight>()[min(first_output + lane, p.outputs - 1)], p.inputs * sizeof(Weight),
                     sweep * sizeof(Weight), SWEEP_BYTES);
    };
    // All rows need the same norm weights, so each quad of lanes fetches one step's and lends them to the others.
    const auto norm_weights = [&](int sweep) {
      return params.norm_weights.data + min(sweep + first + column(lane / 4 % STEPS), p.inputs - 8);
    };

    let_next_kernel_start();
    if (NORMED) prefetch_l1(norm_weights(0));
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) request(0, i);
    prefetch_sweep(SWEEP);
    // The weights leave no registers for the epilogue's vectors.
    const int output = first_output + lane % 2 * 8;
    if (warp == 0 && gemm.scale && output < p.outputs) prefetch_l1(gemm.scale.data + output);
    if (warp == 0 && gemm.bias && output < p.outputs) prefetch_l1(gemm.bias.data + output);
    wait_for_previous_kernel();

    float sums[OCTETS][4] = {};
    Squares<bool(OPTIONS & MMA_SQUARES)> squares[OCTETS];
    for (int sweep = 0; sweep < p.inputs; sweep += SWEEP) {
      prefetch_sweep(sweep + 2 * SWEEP);
      const auto lent = NORMED ? Floats<8>::load(norm_weights(sweep)) : Floats<8>{};
      uint4 inputs[STEPS][OCTETS];
#pragma unroll
      for (int i = 0; i < STEPS * OCTETS; ++i) {
        const int octet = i % OCTETS, at = column(i / OCTETS);
        const bool inside = top + 8 * octet + lane / 4 < gemm.input.rows && at < columns_left;
        inputs[i / OCTETS][octet] = inside ? *reinterpret_cast<const uint4*>(input_rows[octet] + at) : uint4{};
      }
      u32 pairs[4], factors[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) pairs[j] = pack_bf16(lent[2 * j], lent[2 * j + 1]);
#pragma unroll
      for (int i = 0; i < STEPS; ++i) {
        // Without this branch, ptxas saves registers by waiting for the inputs one at a time.
        if (sweep + column(i) >= p.inputs) break;
        const uint4 low = eight_of<Weight>(weights[i / PARTS][0], i % PARTS),
                    high = eight_of<Weight>(weights[i / PARTS][1], i % PARTS);
#pragma unroll
        for (int j = 0; NORMED && j < 4; ++j) factors[j] = __shfl_sync(ALL_LANES, pairs[j], 4 * i + lane % 4);
#pragma unroll
        for (int octet = 0; octet < OCTETS; ++octet) {
          uint4 x = inputs[i][octet];
          if (NORMED) squares[octet].add(x), x = weigh(x, factors);
          else if (PARTS == 1 && p.inputs % 8) x = keep_first(x, columns_left - column(i));
          mma(sums[octet], {low.x, high.x, low.y, high.y}, x.x, x.y);
          mma(sums[octet], {low.z, high.z, low.w, high.w}, x.z, x.w);
        }
        if (i % PARTS == PARTS - 1) request(1, i / PARTS);
      }
      columns_left -= SWEEP, weight_rows[0] += SWEEP, weight_rows[1] += SWEEP;
#pragma unroll
      for (int i = 0; i < OCTETS; ++i) input_rows[i] += SWEEP;
    }

    if (OPTIONS & NEXT_GEMM) prefetch_next_gemm(params);
    const Epilogue epilogue(p, gemm, output);
    // With one octet, the warp's second half has no row of this block's.
    const int own_row = lane / 2 < 8 * OCTETS ? top + lane / 2 : gemm.output.rows;
    const float* gate = Epilogue::gate_of(gemm, own_row);
#pragma unroll
    for (int i = 0; i < 4 * OCTETS; ++i)
      partial[warp][i / 4 * 8 + lane % 4 * 2 + i % 2][i / 2 % 2 * 8 + lane / 4] = sums[i / 4][i % 4];
#pragma unroll
    for (int i = 0; NORMED && i < OCTETS; ++i) {
      const float quad = squares[i].total();
      if (lane % 4 == 0) partial[warp][8 * i + lane / 4][SQUARES] = quad;
    }
    __syncthreads();
    if (warp > 0) return;
    Floats<8> total = {};
    float all_squares = 0;
#pragma unroll
    for (int other = 0; other < WARPS; ++other) {
      const float* row = partial[other][lane / 2 % (8 * OCTETS)];
      const auto part = Floats<8>::load(row + lane % 2 * 8);
#pragma unroll
      for (int i = 0; i < 8; ++i) total[i] += part[i];
      if (NORMED) all_squares += row[SQUARES];
    }
    if constexpr (NORMED) {
      const float inverse = inverse_rms(all_squares, p.inputs, params.epsilon);
#pragma unroll
      for (int i = 0; i < 8; ++i) total[i] = __fmul_rn(total[i], inverse);  // unfused, so that all kernels round alike
    }
    epilogue.finish(p, gemm, own_row, gate, total);
  }
};

#define STREAM(name, octets, options)                                 \
  KERNEL(name, 2, LinearStream<bf16, octets, false, options>)         \
  KERNEL(name##_fp8, 2, LinearStream<e4m3, octets, false, options>)   \
  KERNEL(name##_normed, 2, LinearStream<bf16, octets, true, options>) \
  KERNEL(name##_fp8_normed, 2, LinearStream<e4m3, octets, true, options>)

STREAM(linear_stream_8, 1, 0)
STREAM(linear_stream_16, 2, 0)
STREAM(linear_stream_8_lines, 1, WHOLE_LINES)
STREAM(linear_stream_8_sweep, 1, NEXT_SWEEP)
STREAM(linear_stream_8_next, 1, NEXT_SWEEP | NEXT_GEMM)
KERNEL(linear_stream_8_squares_fp8_normed, 2, LinearStream<e4m3, 1, true, MMA_SQUARES>)
KERNEL(linear_stream_16_squares_fp8_normed, 2, LinearStream<e4m3, 2, true, MMA_SQUARES>)
