// A tiled product of fp16 matrices with fp32 sums, on a device's matrix units.
// Shared memory holds each tile in its operand's own order, eight elements to a word. It holds one
// tile, not two: NVIDIA runs only as many workgroups on a core as fit in 48 KiB together.
#version 450
#extension GL_GOOGLE_include_directive : require
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_KHR_shader_subgroup_basic : require
#pragma use_vulkan_memory_model
#include "memory.glsl"
#include "program.glsl"
#include "matrices.glsl"

layout(constant_id = 202) const uint SUBGROUP = 32;
layout(constant_id = 270) const uint BLOCKS_M = 1;  // A subgroup sums BLOCKS_M by BLOCKS_N blocks.
layout(constant_id = 271) const uint BLOCKS_N = 1;
layout(constant_id = 273) const uint BLOCK_M = 16;  // The device's own shape: 8 or 16 each way.
layout(constant_id = 274) const uint BLOCK_N = 16;
layout(constant_id = 275) const uint BLOCK_K = 16;
SIZE(bool, ALIGNED, 276);  // Tiles that do not overhang may go through `load_whole`.
layout(constant_id = 277) const bool WHOLE = false;  // All tiles do.

const uint LOADS_A = TILE_M * TILE_K / 8 / THREADS, LOADS_B = TILE_N * TILE_K / 8 / THREADS;
// A line has one word to spare, so that eight lines start in different banks.
const uint LINE_A = (A_ALONG_K ? TILE_K : TILE_M) / 8 + 1, LINE_B = (B_ALONG_K ? TILE_K : TILE_N) / 8 + 1;
const uint SIZE_A = LINE_A * (A_ALONG_K ? TILE_M : TILE_K), SIZE_B = LINE_B * (B_ALONG_K ? TILE_N : TILE_K);
// Words through which a subgroup hands a row of blocks to the program.
const uint QUADS = BLOCKS_N * BLOCK_N / 4, SPILL = BLOCK_M * (QUADS + 1);
const uint TILE_WORDS = SIZE_A + SIZE_B, SPILL_WORDS = THREADS / SUBGROUP * SPILL;
const int ORDER_A = A_ALONG_K ? gl_CooperativeMatrixLayoutRowMajor : gl_CooperativeMatrixLayoutColumnMajor;
const int ORDER_B = B_ALONG_K ? gl_CooperativeMatrixLayoutColumnMajor : gl_CooperativeMatrixLayoutRowMajor;

shared uvec4 tiles[TILE_WORDS > SPILL_WORDS ? TILE_WORDS : SPILL_WORDS];
const uint LOADS = LOADS_A + LOADS_B;
uvec4 staged[LOADS];

uint slot(uint side, uint row, uint k) {
    uint line = side == A ? LINE_A : LINE_B;
    return side * SIZE_A + (along_k(side) ? row * line + k / 8 : k * line + row / 8);
}

// The row and k of this thread's load number i.
uvec2 place(uint side, uint i) {
    uint index = (side == A ? i : i - LOADS_A) * THREADS + gl_LocalInvocationIndex;
    uint words = (side == A ? LINE_A : LINE_B) - 1;
    uvec2 at = uvec2(index / words, index % words * 8);
    // Eight neighbours store together. If that is two lines, those four apart are in different banks.
    if (words == 4) at.x = (at.x & ~7u) | (at.x & 1u) << 2 | (at.x >> 1 & 3u);
    return along_k(side) ? at : at.yx;
}

uvec4 load_matrix8(uint side, uint row, uint k, uint run) {
    if (run == 8) {
        if (RAGGED_K && k >= K) return uvec4(0);
        row = min(row, rows_of(side) - (along_k(side) ? 1 : 8));
        return Word4(element(matrix_base[side], F16, matrix_offset(side, row, k))).value;
    }
    vec4 low = load_matrix4(side, row, k, run == 4, true);
    vec4 high = load_matrix4(side, row + (along_k(side) ? 0 : 4), k + (along_k(side) ? 4 : 0), run == 4, true);
    return uvec4(packHalf2x16(low.xy), packHalf2x16(low.zw), packHalf2x16(high.xy), packHalf2x16(high.zw));
}

// A thread's loads are whole lines apart, so one address and constant offsets serve them all.
uvec4 load_whole(uint side, uint i, uint k) {
    uvec2 at = place(side, side * LOADS_A);
    uint64_t first = element(matrix_base[side], F16, matrix_offset(side, (side == A ? first_m : first_n) + at.x, k + at.y));
    uint lines = (i - side * LOADS_A) * THREADS / ((side == A ? LINE_A : LINE_B) - 1);
    return Word4(element(first, F16, along_k(side) ? matrix_offset(side, lines, 0) : matrix_offset(side, 0, lines))).value;
}

void fetch_side(uint side, uint k, uint run) {
    [[unroll]] for (uint j = 0; j < (side == A ? LOADS_A : LOADS_B); j++) {
        uvec2 at = place(side, side * LOADS_A + j);
        staged[side * LOADS_A + j] = load_matrix8(side, (side == A ? first_m : first_n) + at.x, k + at.y, run);
    }
}

// A run that varies is tested once for all of a side's loads, so that they still overlap.
#define FETCH_SIDE(X) if (X##_RUN == 8) fetch_side(X, k, 8); else fetch_side(X, k, VARIES(X##_RUN_CODE) ? 1 : X##_RUN);
void fetch(uint k, bool whole) {
    if (whole) {
        [[unroll]] for (uint i = 0; i < LOADS; i++) staged[i] = load_whole(i < LOADS_A ? A : B, i, k);
        return;
    }
    FETCH_SIDE(A)
    FETCH_SIDE(B)
}

void publish() {
    barrier();
    [[unroll]] for (uint i = 0; i < LOADS; i++) {
        uint side = i < LOADS_A ? A : B;
        uvec2 at = place(side, i);
        tiles[slot(side, at.x, at.y)] = staged[i];
    }
    barrier();
}

#define Sums coopmat<float, gl_ScopeSubgroup, BLOCK_M, BLOCK_N, gl_MatrixUseAccumulator>
#define MULTIPLY \
    [[unroll]] for (uint k = 0; k < TILE_K; k += BLOCK_K) { \
        coopmat<float16_t, gl_ScopeSubgroup, BLOCK_M, BLOCK_K, gl_MatrixUseA> a; \
        coopmat<float16_t, gl_ScopeSubgroup, BLOCK_K, BLOCK_N, gl_MatrixUseB> b[BLOCKS_N]; \
        [[unroll]] for (uint j = 0; j < BLOCKS_N; j++) \
            coopMatLoad(b[j], tiles, slot(B, own_n + j * BLOCK_N, k), LINE_B, ORDER_B); \
        [[unroll]] for (uint i = 0; i < BLOCKS_M; i++) { \
            coopMatLoad(a, tiles, slot(A, own_m + i * BLOCK_M, k), LINE_A, ORDER_A); \
            [[unroll]] for (uint j = 0; j < BLOCKS_N; j++) \
                sums[i * BLOCKS_N + j] = coopMatMulAdd(a, b[j], sums[i * BLOCKS_N + j]); \
        } \
    }

void main() {
    if (group_index() >= groups) return;
    locate_tile();
    const uint SUBGROUPS_M = TILE_M / BLOCK_M / BLOCKS_M;
    uint own_m = gl_SubgroupID % SUBGROUPS_M * BLOCKS_M * BLOCK_M, own_n = gl_SubgroupID / SUBGROUPS_M * BLOCKS_N * BLOCK_N;

    Sums sums[BLOCKS_M * BLOCKS_N];
    [[unroll]] for (uint i = 0; i < BLOCKS_M * BLOCKS_N; i++) sums[i] = Sums(0.0);
    bool inside = WHOLE || (ALIGNED && first_m + TILE_M <= count && first_n + TILE_N <= N);
    fetch(0, WHOLE);
    publish();
    // Loads overlap the product. Starting them a round earlier, across a barrier, measured slower.
    uint tile = 1;
    [[dont_unroll]] for (; tile < (inside ? K / TILE_K : 0); tile++) {
        fetch(tile * TILE_K, true);
        MULTIPLY
        publish();
    }
    [[dont_unroll]] for (; !WHOLE && tile < TILES_K; tile++) {
        fetch(tile * TILE_K, false);
        MULTIPLY
        publish();
    }
    MULTIPLY
    barrier();

    uint spill = gl_SubgroupID * SPILL;
    // The loop is too large to unroll, and one varying index into `sums` would move them all out of registers.
    [[dont_unroll]] for (uint i = 0; i < BLOCKS_M; i++) {
        [[unroll]] for (uint j = 0; j < BLOCKS_M * BLOCKS_N; j++)
            if (j / BLOCKS_N == i)
                coopMatStore(sums[j], tiles, spill + j % BLOCKS_N * BLOCK_N / 4, QUADS + 1, gl_CooperativeMatrixLayoutRowMajor);
        subgroupBarrier();
        for (uint round = 0; round < (BLOCK_M * QUADS + SUBGROUP - 1) / SUBGROUP; round++) {
            uint quad = round * SUBGROUP + gl_SubgroupInvocationID;
            if (SUBGROUP > BLOCK_M * QUADS && quad >= BLOCK_M * QUADS) break;
            vec4 four = uintBitsToFloat(tiles[spill + quad / QUADS * (QUADS + 1) + quad % QUADS]);
            finish_row4(first_m + own_m + i * BLOCK_M + quad / QUADS, first_n + own_n + quad % QUADS * 4, four, WIDTH);
        }
        subgroupBarrier();
    }
}
