// Conversions to and from FP8. Only Hopper is given kernels that use them.
#pragma once
#include "basics.cuh"

enum class e4m3 : uint8_t {};
constexpr float E4M3_MAX = 448;

// Rounds to nearest and saturates. A NaN stays one.
DEVICE u32 pack_e4m3(float low, float high) {
  uint16_t pair = 0;
#if __CUDA_ARCH__ >= 900
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
#endif
  return pair;
}

// The low or the high two of four finite codes, as bf16. The hardware would widen them to f16, too narrow for
// activations. A code's bits, moved to the bottom of a bf16's exponent, are its value over 2^120, even if it is
// subnormal.
template <int HALF> DEVICE u32 widen_e4m3(u32 four) {
  constexpr u32 TWO_TO_THE_120 = 0x7b807b80;
  u32 pair;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(pair) : "r"(four), "n"(HALF ? 0xb3a2 : 0x9180));  // sign-extends each byte
  return multiply_bf16(pair << 4 & 0x87f087f0, TWO_TO_THE_120);
}
