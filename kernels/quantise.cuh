// Writing quantised rows, as src/backend/fp8.rs defines them: e4m3 codes, then an f32 scale for each block of them.
#pragma once
#include "kernel.cuh"
#include "ptx/e4m3.cuh"
#include "ptx/mma.cuh"

constexpr int SCALE_BLOCK = 128;

struct QuantisedRows {
  Matrix<e4m3> codes;
  int width;
  DEVICE float* scales(int row) const { return reinterpret_cast<float*>(codes[row] + width); }
};

// The scale of a block that LANES lanes share, from the largest magnitude in each. Zeros get one that can be inverted.
template <int LANES> DEVICE float block_scale(float largest) {
#pragma unroll
  for (int distance = LANES / 2; distance > 0; distance /= 2)
    largest = fmaxf(largest, __shfl_xor_sync(ALL_LANES, largest, distance));
  return fmaxf(largest, 1e-30f) * (1 / E4M3_MAX);
}

DEVICE float largest_magnitude(const Floats<8>& values) {
  float largest = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) largest = fmaxf(largest, fabsf(values[i]));
  return largest;
}

DEVICE void store_scaled(const QuantisedRows& output, int row, int column, const Floats<8>& values, float scale) {
  const float inverse = __fdividef(1, scale);
  const auto pair = [&](int i) { return pack_e4m3(values[2 * i] * inverse, values[2 * i + 1] * inverse); };
  *reinterpret_cast<uint2*>(output.codes[row] + column) = {pair(0) | pair(1) << 16, pair(2) | pair(3) << 16};
  if (column % SCALE_BLOCK == 0) output.scales(row)[column / SCALE_BLOCK] = scale;
}

// Whole warps call it, and neighbouring lanes hold neighbouring columns.
DEVICE void store_quantised(const QuantisedRows& output, int row, int column, bool inside, const Floats<8>& values) {
  const float scale = block_scale<SCALE_BLOCK / 8>(inside ? largest_magnitude(values) : 0);
  if (inside) store_scaled(output, row, column, values, scale);
}

// Quantises a warp's accumulator of 16 x SCALE_BLOCK into a swizzled box. Returns the scales of the lane's two rows.
DEVICE float2 stage_quantised(u32 box, const float (&values)[SCALE_BLOCK / 2]) {
  const int lane = lane_index();
  float largest[2] = {};
#pragma unroll
  for (int i = 0; i < SCALE_BLOCK / 2; ++i) largest[i / 2 % 2] = fmaxf(largest[i / 2 % 2], fabsf(values[i]));
  const float2 scales = {block_scale<4>(largest[0]), block_scale<4>(largest[1])};
  const float inverse[2] = {__fdividef(1, scales.x), __fdividef(1, scales.y)};
  const u32 first = box + swizzled(lane / 4, lane % 4 * 2);
#pragma unroll
  for (int i = 0; i < SCALE_BLOCK / 4; ++i) {
    const uint16_t pair = pack_e4m3(values[2 * i] * inverse[i % 2], values[2 * i + 1] * inverse[i % 2]);
    *static_cast<uint16_t*>(__cvta_shared_to_generic((first ^ i / 2 * 8) + i % 2 * 8 * SCALE_BLOCK)) = pair;
  }
  return scales;
}

// Stores what stage_quantised returned for the 16 rows from `top`, of which the first `count` exist.
DEVICE void store_scales(const QuantisedRows& output, int top, int count, int block, float2 scales) {
  const int lane = lane_index(), row = lane / 4 + lane % 4 * 8;
  if (lane % 4 < 2 && row < count) output.scales(top + row)[block] = lane % 4 ? scales.y : scales.x;
}
