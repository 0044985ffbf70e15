// A product of some tens of rows with a quantized weight, on a device's matrix units. M is `count`.
//
// The subgroups of a workgroup divide K. Each unpacks to fp16 in its own part of shared memory, so none waits
// for another until their sums are added. The input is fp16, laid out as [K / 16, M rounded up to 16, 16]: a run
// of a strip then meets 512 neighbouring bytes of it, which are loaded straight into a matrix.
#version 450
#extension GL_GOOGLE_include_directive : require
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_KHR_shader_subgroup_basic : require
#pragma use_vulkan_memory_model
#include "memory.glsl"
#include "program.glsl"
#include "blocks.glsl"

layout(constant_id = 202) const uint SUBGROUP = 32;
layout(constant_id = 210) const uint N = 1;
layout(constant_id = 211) const uint K = 32;
layout(constant_id = 212) const uint TILE_M = 16;
layout(constant_id = 213) const uint TILE_N = 32;
SIZE(uint, PADDED_M, 214);
layout(constant_id = 273) const uint BLOCK_M = 16;  // The device's own shape: 8 or 16 each way.
layout(constant_id = 274) const uint BLOCK_N = 16;
layout(constant_id = 275) const uint BLOCK_K = 16;

// A subgroup unpacks a run from each of ACROSS neighbouring strips, in a BAND of the weight's rows, at a time.
const uint ACROSS = 4, BAND = 16, BANDS = TILE_N / BAND, LOADS = BAND * ACROSS / SUBGROUP;
const uint SLICES = THREADS / SUBGROUP, BLOCKS_M = TILE_M / BLOCK_M, BLOCKS_N = TILE_N / BLOCK_N;
const uint STEPS = ACROSS * 16 / BLOCK_K;
const uint ROW_BYTES = K / BLOCK_SIZE * BLOCK_NBYTES, ROW_STRIPS = K / BLOCK_SIZE * STRIPS;
// A line has one word to spare, so that eight lines start in different banks.
const uint LINE = 2 * ACROSS + 1, QUADS = TILE_N / 4;
const uint OWN_WORDS = BAND * LINE;  // Which also hold a row of blocks of sums, since TILE_N is at most 32.

shared uvec4 tiles[SLICES * OWN_WORDS];

layout(buffer_reference, std430, buffer_reference_align = 16) readonly buffer Input { uvec4 words[]; };

#define Sums coopmat<float, gl_ScopeSubgroup, BLOCK_M, BLOCK_N, gl_MatrixUseAccumulator>

uvec2 unpack_four(Run run, uint word) {
    vec4 x = levels_of(run.codes[word]);
    x = BLOCK_OFFSET_SIGN == 0 ? x * run.scale : fma(x, vec4(run.scale), vec4(run.offset));
    return uvec2(packHalf2x16(x.xy), packHalf2x16(x.zw));
}

void main() {
    if (group_index() >= groups) return;
    prepare_levels();
    // Workgroups that read the same blocks are neighbours, so that they share the cache.
    uint tiles_m = (count + TILE_M - 1) / TILE_M, tile_n = group_index() / tiles_m;
    uint first_m = (group_index() - tile_n * tiles_m) * TILE_M, first_n = tile_n * TILE_N;
    uint own = gl_SubgroupID * OWN_WORDS, own_row = gl_SubgroupInvocationID / ACROSS, own_strip = gl_SubgroupInvocationID % ACROSS;
    uint64_t rows[BANDS * LOADS];
    [[unroll]] for (uint i = 0; i < BANDS * LOADS; i++) {
        uint n = first_n + own_row, further = i * (SUBGROUP / ACROSS);
        uint64_t matrix = address[OPERANDS + 1];
        rows[i] = N % TILE_N == 0 ? matrix + n * ROW_BYTES + further * ROW_BYTES : matrix + min(n + further, N - 1) * ROW_BYTES;
    }

    Sums sums[BLOCKS_M * BLOCKS_N];
    [[unroll]] for (uint i = 0; i < BLOCKS_M * BLOCKS_N; i++) sums[i] = Sums(0.0);
    [[dont_unroll]] for (uint start = 0; start < ROW_STRIPS; start += SLICES * ACROSS) {
        // Strips past the row's end repeat its last, times 0.
        const bool RAGGED = ROW_STRIPS % (SLICES * ACROSS) != 0;
        uint first = start + gl_SubgroupID * ACROSS, strip = RAGGED ? min(first + own_strip, ROW_STRIPS - 1) : first + own_strip;
        Run runs[BLOCK_STACKED * BANDS * LOADS];
        [[unroll]] for (uint i = 0; i < BLOCK_STACKED * BANDS * LOADS; i++) {
            runs[i] = unpack_run(rows[i % (BANDS * LOADS)], strip, i / (BANDS * LOADS));
            if (RAGGED && first + own_strip >= ROW_STRIPS) runs[i].scale = runs[i].offset = 0.0;
        }
        [[unroll]] for (uint run = 0; run < BLOCK_STACKED; run++) {
            coopmat<float16_t, gl_ScopeSubgroup, BLOCK_M, BLOCK_K, gl_MatrixUseA> x[STEPS * BLOCKS_M];
            [[unroll]] for (uint i = 0; i < STEPS * BLOCKS_M; i++) {
                uint k = i / BLOCKS_M * BLOCK_K, column = first_column(RAGGED ? min(first + k / 16, ROW_STRIPS - 1) : first + k / 16, run);
                uint m = min(first_m + i % BLOCKS_M * BLOCK_M, PADDED_M - BLOCK_M);
                Input source = Input(address[OPERANDS] + 2 * (column * PADDED_M + 16 * m + k % 16));
                coopMatLoad(x[i], source.words, 0, 2, gl_CooperativeMatrixLayoutRowMajor);
            }
            [[unroll]] for (uint band = 0; band < BANDS; band++) {
                [[unroll]] for (uint i = 0; i < 2 * LOADS; i++) {
                    Run packed = runs[(run * BANDS + band) * LOADS + i / 2];
                    uint row = i / 2 * (SUBGROUP / ACROSS) + own_row, word = i % 2 * 2;
                    tiles[own + row * LINE + 2 * own_strip + i % 2] = uvec4(unpack_four(packed, word), unpack_four(packed, word + 1));
                }
                subgroupBarrier();
                [[unroll]] for (uint i = 0; i < STEPS * BAND / BLOCK_N; i++) {
                    uint step = i % STEPS, row = i / STEPS * BLOCK_N, j = (band * BAND + row) / BLOCK_N;
                    coopmat<float16_t, gl_ScopeSubgroup, BLOCK_K, BLOCK_N, gl_MatrixUseB> weight;
                    coopMatLoad(weight, tiles, own + row * LINE + step * BLOCK_K / 8, LINE, gl_CooperativeMatrixLayoutColumnMajor);
                    [[unroll]] for (uint m = 0; m < BLOCKS_M; m++)
                        sums[m * BLOCKS_N + j] = coopMatMulAdd(x[step * BLOCKS_M + m], weight, sums[m * BLOCKS_N + j]);
                }
                subgroupBarrier();
            }
        }
    }

    // The loop is too large to unroll, and one varying index into `sums` would move them all out of registers.
    [[dont_unroll]] for (uint i = 0; i < BLOCKS_M; i++) {
        [[unroll]] for (uint j = 0; j < BLOCKS_M * BLOCKS_N; j++)
            if (j / BLOCKS_N == i)
                coopMatStore(sums[j], tiles, own + j % BLOCKS_N * BLOCK_N / 4, QUADS + 1, gl_CooperativeMatrixLayoutRowMajor);
        barrier();
        [[dont_unroll]] for (uint quad = gl_LocalInvocationIndex; quad < BLOCK_M * QUADS; quad += THREADS) {
            uint m = first_m + i * BLOCK_M + quad / QUADS, n = first_n + quad % QUADS * 4;
            vec4 four = vec4(0);
            [[unroll]] for (uint slice = 0; slice < SLICES; slice++) four += uintBitsToFloat(tiles[slice * OWN_WORDS + quad + quad / QUADS]);
            if (m < count && n < N) finish4(m * N + n, four, N - n, WIDTH);
        }
        barrier();
    }
}
