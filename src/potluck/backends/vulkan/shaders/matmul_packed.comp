// A tiled product of 16-bit matrices in fp16 arithmetic, which many devices do two elements at a time.
//
// fp16 has too little range for the products and too few bits for a long sum. So each row of a tile is scaled
// by a power of two of its own, which keeps every sum over the tile in range, and those sums are added in fp32.
#version 450
#extension GL_GOOGLE_include_directive : require
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#include "memory.glsl"
#include "program.glsl"
#include "matrices.glsl"

layout(constant_id = 270) const uint QUADS_M = 1;  // A thread sums QUADS_M by QUADS_N blocks of 4 by 4.
layout(constant_id = 271) const uint QUADS_N = 1;
layout(constant_id = 272) const bool AHEAD = false;  // A tile is loaded while the one before is multiplied.

const uint THREADS_M = TILE_M / 4 / QUADS_M, THREADS_N = TILE_N / 4 / QUADS_N, ROWS = TILE_M + TILE_N;
const uint SUMS = QUADS_M * 4 * QUADS_N;
// Scaled elements are below 2^(TOP + 1), so a sum of 32 products is at most 2^15.
const int TOP = 4;

// Tiles are stored k first, with A's rows and then B's.
shared f16vec4 tiles[TILE_K * ROWS / 4];
shared vec4 units[ROWS / 4];  // What 1 stands for in each row.

// Each thread brings one row of a tile.
uint own_row = gl_LocalInvocationIndex;
uvec4 staged[TILE_K / 8];

void fetch_row(uint side, uint k, uint run) {
    [[unroll]] for (uint i = 0; i < TILE_K / 8; i++)
        staged[i] = load_matrix8(side, first_row(side) + own_row - side * TILE_M, k + 8 * i, run);
}

void fetch(uint k) {
    if (own_row < TILE_M) WITH_RUN(fetch_row, A, k) else WITH_RUN(fetch_row, B, k)
}

void publish() {
    vec4 x[TILE_K / 4], magnitudes = vec4(0);
    [[unroll]] for (uint i = 0; i < TILE_K / 4; i++) {
        x[i] = decode_pairs(A_TYPE, i % 2 == 0 ? staged[i / 2].xy : staged[i / 2].zw);
        magnitudes = max(magnitudes, abs(x[i]));
    }
    float largest = max(max(magnitudes.x, magnitudes.y), max(magnitudes.z, magnitudes.w));
    int power = min(TOP - exponent_of(largest), 126);
    vec2 factors = powers_of_two(ivec4(power, -power, 0, 0)).xy;
    units[own_row / 4][own_row % 4] = factors.y;
    [[unroll]] for (uint k = 0; k < TILE_K; k++)
        tiles[k * (ROWS / 4) + own_row / 4][own_row % 4] = float16_t(x[k / 4][k % 4] * factors.x);
}

void main() {
    if (!locate_tile()) return;
    // 32 neighbours cover 4 by 8 blocks, which needs the fewest reads of shared memory.
    uint thread = gl_LocalInvocationIndex;
    uint quad_m = thread / 8 % THREADS_M, quad_n = thread / 8 / THREADS_M * 8 + thread % 8;

    vec4 sums[SUMS];
    [[unroll]] for (uint i = 0; i < SUMS; i++) sums[i] = vec4(0);
    if (AHEAD) fetch(0);
    [[dont_unroll]] for (uint tile = 0; tile < TILES_K; tile++) {
        if (!AHEAD) fetch(tile * TILE_K);
        publish();
        if (AHEAD) fetch(min(tile + 1, TILES_K - 1) * TILE_K);
        barrier();
        f16vec4 partial[SUMS];
        [[unroll]] for (uint i = 0; i < SUMS; i++) partial[i] = f16vec4(0);
        [[unroll]] for (uint k = 0; k < TILE_K; k++) {
            f16vec4 b[QUADS_N];
            [[unroll]] for (uint j = 0; j < QUADS_N; j++) b[j] = tiles[k * (ROWS / 4) + TILE_M / 4 + j * THREADS_N + quad_n];
            [[unroll]] for (uint i = 0; i < QUADS_M; i++) {
                f16vec4 a = tiles[k * (ROWS / 4) + i * THREADS_M + quad_m];
                [[unroll]] for (uint j = 0; j < 4 * QUADS_N; j++)
                    partial[i * 4 * QUADS_N + j] = fma(f16vec4(a[j / QUADS_N]), b[j % QUADS_N], partial[i * 4 * QUADS_N + j]);
            }
        }
        [[unroll]] for (uint i = 0; i < SUMS; i++) {
            uint row = i / QUADS_N;
            vec4 unit = units[row / 4 * THREADS_M + quad_m][row % 4] * units[TILE_M / 4 + i % QUADS_N * THREADS_N + quad_n];
            sums[i] = fma(vec4(partial[i]), unit, sums[i]);
        }
        barrier();
    }

    if (WIDTH == 4) FINISH_QUADS(4) else FINISH_QUADS(1)
}
