// Types, thread indices and scalar instructions for every card from sm_80 up.
#pragma once
#include <cuda_bf16.h>

#include <cstdint>

using u32 = uint32_t;
using u64 = uint64_t;
using bf16 = __nv_bfloat16;
#define DEVICE __device__ __forceinline__

constexpr u32 ALL_LANES = ~0u;
constexpr float LOG2_E = 1.4426950409f;
__host__ __device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

// A `u32` address is a shared-memory address.
DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }
// The shuffle tells the compiler that the value is warp-uniform, so what follows from it stays in uniform registers.
DEVICE int warp_index() { return __shfl_sync(ALL_LANES, threadIdx.x / 32, 0); }
DEVICE int lane_index() { return threadIdx.x % 32; }

// Programmatic dependent launch: a kernel starts while the one before it runs. Until it has waited it may read only
// weights and tables. Every block waits, even an idle one, or a later kernel could overtake an earlier one.
// Plain loads only: ptxas moves ld.global.nc (__ldg, const __restrict__) across the wait.
DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}
// Waiting first keeps a single kernel queued behind this one, not a crowd that takes up its SMs.
DEVICE void take_turn() { wait_for_previous_kernel(), let_next_kernel_start(); }

DEVICE float exp2_approx(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
DEVICE float tanh_approx(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}
DEVICE float silu(float x) { return __fdividef(x, 1 + exp2_approx(-LOG2_E * x)); }
DEVICE float inverse_rms(float squares, int count, float epsilon) { return rsqrtf(squares / count + epsilon); }
DEVICE u32 pack_bf16(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
DEVICE float2 unpack_bf16(u32 pair) { return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u)}; }
DEVICE u32 multiply_bf16(u32 pair, u32 factors) {
  constexpr u32 MINUS_ZERO = 0x80008000;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(pair), "r"(factors), "r"(MINUS_ZERO));
  return pair;
}
DEVICE void prefetch_l1(const void* address) { asm volatile("prefetch.global.L1 [%0];" ::"l"(address)); }

// The sum over each aligned group of LANES lanes, in all of them.
template <int LANES> DEVICE float lane_sum(float value) {
#pragma unroll
  for (int distance = LANES / 2; distance > 0; distance /= 2) value += __shfl_xor_sync(ALL_LANES, value, distance);
  return value;
}

// N consecutive elements as floats, moved with as few aligned accesses as possible.
template <int N> struct Floats {
  static_assert(N == 4 || N == 8);
  float at[N];
  struct alignas(2 * N) Packed {
    u32 pairs[N / 2];
  };

  DEVICE float& operator[](int i) { return at[i]; }
  DEVICE float operator[](int i) const { return at[i]; }
  DEVICE static Floats load(const bf16* source) {
    const Packed packed = *reinterpret_cast<const Packed*>(source);
    Floats values;
#pragma unroll
    for (int i = 0; i < N / 2; ++i)
      values[2 * i] = unpack_bf16(packed.pairs[i]).x, values[2 * i + 1] = unpack_bf16(packed.pairs[i]).y;
    return values;
  }
  DEVICE static Floats load(const float* source) {
    Floats values;
#pragma unroll
    for (int i = 0; i < N; i += 4) {
      const float4 four = *reinterpret_cast<const float4*>(source + i);
      values[i] = four.x, values[i + 1] = four.y, values[i + 2] = four.z, values[i + 3] = four.w;
    }
    return values;
  }
  DEVICE void store(bf16* target) const {
    Packed packed;
#pragma unroll
    for (int i = 0; i < N / 2; ++i) packed.pairs[i] = pack_bf16(at[2 * i], at[2 * i + 1]);
    *reinterpret_cast<Packed*>(target) = packed;
  }
  DEVICE void store(float* target) const {
#pragma unroll
    for (int i = 0; i < N; i += 4) *reinterpret_cast<float4*>(target + i) = {at[i], at[i + 1], at[i + 2], at[i + 3]};
  }
};
