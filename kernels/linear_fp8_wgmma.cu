// The e4m3 tiles of linear_wgmma.cuh. Promotion takes the registers that ping-pong would need.
#include "linear_wgmma.cuh"

TILE(linear_fp8_wgmma_96x2, e4m3, 96, 2, false)
TILE(linear_fp8_wgmma_128x1, e4m3, 128, 1, false)
TILE(linear_fp8_wgmma_192x1, e4m3, 192, 1, false)
TILE(linear_fp8_wgmma_192x2, e4m3, 192, 2, false)
TILE(linear_fp8_wgmma_256x2, e4m3, 256, 2, false)
KERNEL(linear_fp8_wgmma_128x1_quantised_gelu, 1, LinearWgmma<e4m3, 128, 1, false, QUANTISED_GELU>)
KERNEL(linear_fp8_wgmma_256x2_quantised_gelu, 1, LinearWgmma<e4m3, 256, 2, false, QUANTISED_GELU>)
// With one scale for each row there is no promotion.
KERNEL(linear_fp8_wgmma_row_scale_128x2_quantised_gelu, 1, LinearWgmma<row_scaled_e4m3, 128, 2, true, QUANTISED_GELU>)
KERNEL(linear_fp8_wgmma_row_scale_256x2_quantised_gelu, 1, LinearWgmma<row_scaled_e4m3, 256, 2, false, QUANTISED_GELU>)
KERNEL(linear_fp8_wgmma_row_scale_128x2_plain, 1, LinearWgmma<row_scaled_e4m3, 128, 2, true, PLAIN>)
