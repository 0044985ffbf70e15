// A product of fp16 matrices with fp32 sums, on NVIDIA's workgroup-wide matrices: the driver does the
// staging. Both operands are contiguous along their own axis, in runs of 8.
#version 450
#extension GL_GOOGLE_include_directive : require
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_NV_cooperative_matrix2 : require
#pragma use_vulkan_memory_model
#include "memory.glsl"
#include "program.glsl"
#include "matrices.glsl"

layout(constant_id = 270) const uint UNROLL = 1;  // Divides the number of tiles along K.
layout(constant_id = 271) const uint CLAMP = 0;  // 1 where tiles overhang the matrices.
layout(constant_id = 272) const uint PLAIN = POSITION;  // F16 or F32 where the program only stores, densely.
layout(constant_id = 273) const uint SLAB = 0;  // Rows that pass through shared memory together, if any do.

const uint SLAB_LINE = TILE_N / 4 + 1;
shared vec4 slab[SLAB == 0 ? 1 : SLAB * SLAB_LINE];

layout(buffer_reference, std430, buffer_reference_align = 16) buffer Halves { float16_t values[]; };
layout(buffer_reference, std430, buffer_reference_align = 16) buffer Floats { float values[]; };

#define Tile(type, rows, columns, use) coopmat<type, gl_ScopeWorkgroup, rows, columns, use>
#define Layout tensorLayoutNV<2, CLAMP>

Layout matrix_layout(uint lines, uint length, uint pitch) {
    Layout whole = setTensorLayoutDimensionNV(createTensorLayoutNV(2, CLAMP), lines, length);
    return setTensorLayoutStrideNV(whole, pitch, 1);
}

float finish_element(const in uint row, const in uint column, const in float sum) {
    uint m = first_m + row, n = first_n + column;
    if (CLAMP == 0 || (m < count && n < N)) finish((batch * count + m) * N + n, vec4(sum));
    return sum;
}

uint first_row;

float spill_element(const in uint row, const in uint column, const in float sum) {
    if (row - first_row < SLAB) slab[(row - first_row) * SLAB_LINE + column / 4][column % 4] = sum;
    return sum;
}

void main() {
    if (group_index() >= groups) return;
    locate_tile();
    Layout layout_a = A_ALONG_K ? matrix_layout(count, K, A_ROW) : matrix_layout(K, count, A_DEPTH);
    Layout layout_b = B_ALONG_K ? matrix_layout(N, K, B_ROW) : matrix_layout(K, N, B_DEPTH);
    tensorViewNV<2, false, 1, 0> transposed = createTensorViewNV(2, false, 1, 0);
    Halves left = Halves(matrix_base[A]), right = Halves(matrix_base[B]);

    Tile(float, TILE_M, TILE_N, gl_MatrixUseAccumulator) sums = Tile(float, TILE_M, TILE_N, gl_MatrixUseAccumulator)(0.0);
    [[dont_unroll]] for (uint round = 0; round < TILES_K / UNROLL; round++) {
        [[unroll]] for (uint i = 0; i < UNROLL; i++) {
            uint k = (round * UNROLL + i) * TILE_K;
            Tile(float16_t, TILE_M, TILE_K, gl_MatrixUseA) a;
            Tile(float16_t, TILE_K, TILE_N, gl_MatrixUseB) b;
            if (A_ALONG_K) coopMatLoadTensorNV(a, left.values, 0, sliceTensorLayoutNV(layout_a, first_m, TILE_M, k, TILE_K));
            else coopMatLoadTensorNV(a, left.values, 0, sliceTensorLayoutNV(layout_a, k, TILE_K, first_m, TILE_M), transposed);
            if (B_ALONG_K) coopMatLoadTensorNV(b, right.values, 0, sliceTensorLayoutNV(layout_b, first_n, TILE_N, k, TILE_K), transposed);
            else coopMatLoadTensorNV(b, right.values, 0, sliceTensorLayoutNV(layout_b, k, TILE_K, first_n, TILE_N));
            sums = coopMatMulAdd(a, b, sums);
        }
    }

    Layout tile = sliceTensorLayoutNV(matrix_layout(count, N, N), first_m, TILE_M, first_n, TILE_N);
    uint64_t result = element(address[OUTPUT], PLAIN, int(batch * count * N));
    if (PLAIN == F16) {
        coopMatStoreTensorNV(Tile(float16_t, TILE_M, TILE_N, gl_MatrixUseAccumulator)(sums), Halves(result).values, 0, tile);
    } else if (PLAIN == F32) {
        coopMatStoreTensorNV(sums, Floats(result).values, 0, tile);
    } else if (SLAB == 0) {
        coopMatPerElementNV(sums, sums, finish_element);
    } else {
        [[dont_unroll]] for (first_row = 0; first_row < TILE_M; first_row += SLAB) {
            barrier();
            Tile(float, TILE_M, TILE_N, gl_MatrixUseAccumulator) unused;
            coopMatPerElementNV(unused, sums, spill_element);
            barrier();
            for (uint round = 0; round < SLAB * TILE_N / 4 / THREADS; round++) {
                uint quad = round * THREADS + gl_LocalInvocationIndex, row = quad / (TILE_N / 4), column = quad % (TILE_N / 4);
                finish_row4(first_m + first_row + row, first_n + 4 * column, slab[row * SLAB_LINE + column]);
            }
        }
    }
}
