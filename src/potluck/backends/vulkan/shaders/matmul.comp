// A tiled product in fp32 arithmetic, for any device and any strides.
// While one half of shared memory is multiplied, the next tiles travel through registers to the other.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "memory.glsl"
#include "program.glsl"
#include "matrices.glsl"

layout(constant_id = 270) const uint QUADS_M = 1;  // A thread sums QUADS_M by QUADS_N blocks of 4 by 4.
layout(constant_id = 271) const uint QUADS_N = 1;

const uint THREADS_M = TILE_M / 4 / QUADS_M, THREADS_N = TILE_N / 4 / QUADS_N;
const uint LOADS_A = TILE_M * TILE_K / 4 / THREADS, LOADS_B = TILE_N * TILE_K / 4 / THREADS;
const uint SIZE_A = TILE_K * TILE_M / 4 + TILE_K / 2, SIZE_B = TILE_K * TILE_N / 4 + TILE_K / 2;

shared vec4 tiles[2 * (SIZE_A + SIZE_B)];
vec4 staged[LOADS_A + LOADS_B];

// Tiles are stored k first. Every fourth line is shifted, so that transposing stores hit different banks.
uint slot(uint stage, uint side, uint k, uint quad) {
    return stage * (SIZE_A + SIZE_B) + side * SIZE_A + k * ((side == A ? TILE_M : TILE_N) / 4) + k / 4 * 2 + quad;
}

// The row and k of this thread's load number i.
uvec2 place(uint side, uint i) {
    uint index = (side == A ? i : i - LOADS_A) * THREADS + gl_LocalInvocationIndex;
    uint quads = (along_k(side) ? TILE_K : side == A ? TILE_M : TILE_N) / 4;
    uvec2 at = uvec2(index / quads, index % quads * 4);
    return along_k(side) ? at : at.yx;
}

void fetch(uint k, bool padded) {
    [[unroll]] for (uint i = 0; i < LOADS_A + LOADS_B; i++) {
        uint side = i < LOADS_A ? A : B;
        uvec2 at = place(side, i);
        staged[i] = load_matrix4(side, first_row(side) + at.x, k + at.y, run_of(side) >= 4, padded);
    }
}

void publish(uint stage) {
    [[unroll]] for (uint i = 0; i < LOADS_A + LOADS_B; i++) {
        uint side = i < LOADS_A ? A : B;
        uvec2 at = place(side, i);
        if (along_k(side)) {
            uint first = slot(stage, side, at.y, at.x / 4), line = (side == A ? TILE_M : TILE_N) / 4;
            [[unroll]] for (uint j = 0; j < 4; j++) tiles[first + j * line][at.x % 4] = staged[i][j];
        } else {
            tiles[slot(stage, side, at.y, at.x / 4)] = staged[i];
        }
    }
    barrier();
}

void main() {
    if (!locate_tile()) return;
    // 32 neighbours cover 4 by 8 blocks, which needs the fewest reads of shared memory.
    uint thread = gl_LocalInvocationIndex;
    uint quad_m = thread / 8 % THREADS_M, quad_n = thread / 8 / THREADS_M * 8 + thread % 8;

    vec4 sums[QUADS_M * 4 * QUADS_N];
    [[unroll]] for (uint i = 0; i < QUADS_M * 4 * QUADS_N; i++) sums[i] = vec4(0);
    // A last tile that may overhang goes first, so that the loop's loads need no test.
    fetch(RAGGED_K ? (TILES_K - 1) * TILE_K : 0, true);
    publish(0);
    [[dont_unroll]] for (uint tile = 0; tile < TILES_K; tile++) {
        fetch((RAGGED_K ? tile : min(tile + 1, TILES_K - 1)) * TILE_K, false);
        [[unroll]] for (uint k = 0; k < TILE_K; k++) {
            vec4 b[QUADS_N];
            [[unroll]] for (uint j = 0; j < QUADS_N; j++) b[j] = tiles[slot(tile & 1, B, k, j * THREADS_N + quad_n)];
            [[unroll]] for (uint i = 0; i < QUADS_M; i++) {
                vec4 a = tiles[slot(tile & 1, A, k, i * THREADS_M + quad_m)];
                [[unroll]] for (uint j = 0; j < 4 * QUADS_N; j++)
                    sums[i * 4 * QUADS_N + j] = fma(vec4(a[j / QUADS_N]), b[j % QUADS_N], sums[i * 4 * QUADS_N + j]);
            }
        }
        publish(~tile & 1);
    }

    if (WIDTH == 4) FINISH_QUADS(4) else FINISH_QUADS(1)
}
