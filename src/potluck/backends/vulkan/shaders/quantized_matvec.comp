// A product of few rows with a quantized weight, which is unpacked in registers. M is `count`.
// A team of threads divides the strips of COLUMNS of the weight's rows, which share its loads of the input.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "memory.glsl"
#include "program.glsl"
#include "team.glsl"
#include "blocks.glsl"

layout(constant_id = 210) const uint N = 1;
layout(constant_id = 211) const uint K = 32;
layout(constant_id = 212) const uint TILE_M = 1;
layout(constant_id = 213) const uint COLUMNS = 1;
layout(constant_id = 214) const uint MEMBERS = 32;
layout(constant_id = 215) const uint EXPERTS = 0;  // With any, TILE_M is 1, and a list says which each row takes.
layout(constant_id = 216) const uint EXPERT_TYPE = I64;
layout(constant_id = 220) const uint A_TYPE = F32;
SIZE(int, A_ROW, 221);
SIZE(int, A_DEPTH, 222);
SIZE(uint, A_RUN, 223);

const uint TEAMS = THREADS / MEMBERS, TILE_N = TEAMS * COLUMNS, SUMS = TILE_M * COLUMNS;
const uint LANES = MEMBERS < SUBGROUP ? MEMBERS : SUBGROUP, PARTS = MEMBERS / LANES;
const uint ROW_BYTES = K / BLOCK_SIZE * BLOCK_NBYTES, ROW_STRIPS = K / BLOCK_SIZE * STRIPS;

shared float partials[TEAMS * PARTS * SUMS];

vec4 load_input(uint m, uint k) {
    int offset = int(min(m, count - 1)) * A_ROW;
    if (A_RUN >= 4) return load_float4(element(address[OPERANDS], A_TYPE, offset), A_TYPE, int(k));
    return gather_float4(address[OPERANDS], A_TYPE, offset + int(k) * A_DEPTH, A_DEPTH, 4);
}

// The row's expert, modulo their count.
uint expert_of(uint m) {
    int64_t number = decode(EXPERT_TYPE, load_bits(element(address[OPERANDS + 2], EXPERT_TYPE, int(m)), size_of(EXPERT_TYPE))).n;
    uint rest = uint(uint64_t(number < 0 ? ~number : number) % max(EXPERTS, 1));
    return number < 0 ? EXPERTS - 1 - rest : rest;
}

void main() {
    if (group_index() >= groups) return;
    prepare_levels();
    // Workgroups that read the same blocks are neighbours, so that they share the cache.
    uint tiles_m = (count + TILE_M - 1) / TILE_M, tile_n = tiles_m == 1 ? group_index() : group_index() / tiles_m;
    uint first_m = (group_index() - tile_n * tiles_m) * TILE_M, first_n = tile_n * TILE_N, thread = thread_index();
    uint64_t matrix = address[OPERANDS + 1] + (EXPERTS > 0 ? expert_of(first_m) * N * ROW_BYTES : 0);
    uint64_t rows[COLUMNS];
    [[unroll]] for (uint c = 0; c < COLUMNS; c++) {
        uint n = first_n + thread / MEMBERS * COLUMNS;
        rows[c] = N % TILE_N == 0 ? matrix + n * ROW_BYTES + c * ROW_BYTES : matrix + min(n + c, N - 1) * ROW_BYTES;
    }

    float sums[SUMS];
    [[unroll]] for (uint i = 0; i < SUMS; i++) sums[i] = 0.0;
    [[dont_unroll]] for (uint strip = thread % MEMBERS; strip < ROW_STRIPS; strip += MEMBERS) {
        Run runs[BLOCK_STACKED * COLUMNS];
        [[unroll]] for (uint i = 0; i < BLOCK_STACKED * COLUMNS; i++) runs[i] = unpack_run(rows[i % COLUMNS], strip, i / COLUMNS);
        [[unroll]] for (uint run = 0; run < BLOCK_STACKED; run++) {
            float dots[SUMS], totals[TILE_M];  // Of the input times the levels, and of the input.
            [[unroll]] for (uint i = 0; i < SUMS; i++) dots[i] = totals[i / COLUMNS] = 0.0;
            [[unroll]] for (uint word = 0; word < WORDS; word++) {
                vec4 levels[COLUMNS];
                [[unroll]] for (uint c = 0; c < COLUMNS; c++) levels[c] = levels_of(runs[run * COLUMNS + c].codes[word]);
                [[unroll]] for (uint m = 0; m < TILE_M; m++) {
                    vec4 x = load_input(first_m + m, first_column(strip, run) + 4 * word);
                    totals[m] += (x.x + x.y) + (x.z + x.w);
                    [[unroll]] for (uint c = 0; c < COLUMNS; c++) {
                        vec4 level = levels[c];
                        uint i = m * COLUMNS + c;
                        dots[i] = fma(x.w, level.w, fma(x.z, level.z, fma(x.y, level.y, fma(x.x, level.x, dots[i]))));
                    }
                }
            }
            [[unroll]] for (uint i = 0; i < SUMS; i++) {
                sums[i] = fma(dots[i], runs[run * COLUMNS + i % COLUMNS].scale, sums[i]);
                if (BLOCK_OFFSET_SIGN != 0) sums[i] = fma(totals[i / COLUMNS], runs[run * COLUMNS + i % COLUMNS].offset, sums[i]);
            }
        }
    }

    [[unroll]] for (uint i = 0; i < SUMS; i++) {
        [[unroll]] for (uint level = 0; level < 7; level++)
            if (1u << level < LANES) sums[i] += subgroupShuffleXor(sums[i], 1u << level);
    }
    if (thread % LANES == 0) {
        [[unroll]] for (uint i = 0; i < SUMS; i++) partials[thread / LANES * SUMS + i] = sums[i];
    }
    barrier();
    [[dont_unroll]] for (uint result = thread; result < TILE_M * TILE_N; result += THREADS) {
        uint m = result / TILE_N, n = result % TILE_N;
        float total = 0.0;
        [[unroll]] for (uint part = 0; part < PARTS; part++) total += partials[(n / COLUMNS * PARTS + part) * SUMS + m * COLUMNS + n % COLUMNS];
        if (first_m + m < count && first_n + n < N) finish_narrow((first_m + m) * N + first_n + n, vec4(total));
    }
}
