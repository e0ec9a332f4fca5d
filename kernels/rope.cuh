// QK norm and RoPE, for the kernels that apply them.
#pragma once
#include "kernel.cuh"

struct RotateParams {
  Matrix<bf16> qkv, cache;
  Matrix<const int> slots;
  Matrix<const float> rotations;
  Lookup norm;
  int query_heads, kv_heads, size, adjacent;
  float epsilon;
};

// The products are fused by hand, so that every kernel rounds alike.
DEVICE void turn(float& x, float& y, float cos, float sin) {
  const float old = x;
  x = fmaf(old, cos, -y * sin), y = fmaf(old, sin, y * cos);
}

// One lane's four pairs of a head that LANES lanes share. A lane beyond the head reads the first lane's.
template <int LANES> struct HeadPart {
  bool inside;
  int part, columns[2];

  DEVICE explicit HeadPart(const RotateParams& p)
      : inside(8 * (threadIdx.x % LANES) < p.size),
        part(inside ? threadIdx.x % LANES : 0),
        columns{p.adjacent ? 8 * part : 4 * part, p.adjacent ? 8 * part + 4 : 4 * part + p.size / 2} {}

  template <class T> DEVICE Floats<8> load(const T* head) const {
    const auto low = Floats<4>::load(head + columns[0]), high = Floats<4>::load(head + columns[1]);
    return {low[0], low[1], low[2], low[3], high[0], high[1], high[2], high[3]};
  }
  DEVICE void store(const Floats<8>& values, bf16* head) const {
    if (!inside) return;
    Floats<4>{values[0], values[1], values[2], values[3]}.store(head + columns[0]);
    Floats<4>{values[4], values[5], values[6], values[7]}.store(head + columns[1]);
  }
  DEVICE Floats<8> norm_weights(const RotateParams& p, int row, bool of_keys) const {
    return p.norm ? load(p.norm[row] + of_keys * p.size) : Floats<8>{};
  }
  DEVICE Floats<8> turns(const RotateParams& p, int row) const { return Floats<8>::load(p.rotations[row] + 8 * part); }

  // Whole warps call it. A value head stays as it is.
  DEVICE void rotate(const RotateParams& p, int head, Floats<8>& values, const Floats<8>& weights,
                     const Floats<8>& turns) const {
    const bool rotated = head < p.query_heads + p.kv_heads;
    if (p.norm) {
      float squares = 0;
#pragma unroll
      for (int i = 0; i < 8; ++i) squares = fmaf(values[i], values[i], squares);
      const float inverse = inverse_rms(lane_sum<LANES>(inside ? squares : 0), p.size, p.epsilon);
#pragma unroll
      for (int i = 0; i < 8; ++i)
        if (rotated) values[i] *= inverse * weights[i];
    }
    if (!rotated) return;
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      const float cos = turns[2 * pair], sin = turns[2 * pair + 1];
      p.adjacent ? turn(values[2 * pair], values[2 * pair + 1], cos, sin)
                 : turn(values[pair], values[pair + 4], cos, sin);
    }
  }
};
