// A product with few rows, which costs one read of B for every TILE_M of them: decoding is made of these.
// A team of threads divides K for up to four columns, which share its loads of A.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "memory.glsl"
#include "program.glsl"
#include "team.glsl"
#include "matrices.glsl"

layout(constant_id = 270) const uint MEMBERS = 1;
layout(constant_id = 271) const uint UNROLL = 1;  // Steps along K whose loads of B are in flight together.

const uint TEAMS = THREADS / MEMBERS, COLUMNS = TILE_N / TEAMS, SPACING = B_ALONG_K ? 1 : TEAMS;
const uint RUN = B_ALONG_K ? TILE_K / UNROLL / MEMBERS : 1;  // Along K in one load: 1, 4 or 8.
const uint LOADS = B_ALONG_K ? COLUMNS : 1;  // That cover the team's columns.

shared vec4 partials[THREADS];

void load_run(uint side, uint row, uint k, out vec4 low, out vec4 high) {
    high = vec4(0);
    if (RUN == 8 && type_of(side) != F32) {
        uvec4 bits = RAGGED_K && k >= K ? uvec4(0) : load_word(word_address(side, row, k));
        low = decode_pairs(type_of(side), bits.xy);
        high = decode_pairs(type_of(side), bits.zw);
    } else {
        low = load_matrix4(side, row, k, run_of(side) >= 4, true);
        if (RUN == 8) high = load_matrix4(side, row, k + 4, true, true);
    }
}

void main() {
    if (!locate_tile()) return;
    uint thread = thread_index(), member = thread / SPACING % MEMBERS;
    uint n = first_n + (B_ALONG_K ? thread / MEMBERS : thread % TEAMS) * COLUMNS;

    vec4 sums[TILE_M];
    [[unroll]] for (uint m = 0; m < TILE_M; m++) sums[m] = vec4(0);
    for (uint tile = 0; tile < TILES_K; tile++) {
        vec4 low[UNROLL * LOADS], high[UNROLL * LOADS];
        uint first_k = tile * TILE_K + member * RUN;
        [[unroll]] for (uint i = 0; i < UNROLL * LOADS; i++)
            load_run(B, n + i % LOADS, first_k + i / LOADS * MEMBERS * RUN, low[i], high[i]);
        [[unroll]] for (uint i = 0; i < UNROLL * TILE_M; i++) {
            uint step = i / TILE_M, m = i % TILE_M, k = first_k + step * MEMBERS * RUN;
            if (B_ALONG_K) {
                vec4 a_low, a_high;
                load_run(A, first_m + m, k, a_low, a_high);
                [[unroll]] for (uint j = 0; j < COLUMNS * RUN; j++) {
                    uint load = step * COLUMNS + j % COLUMNS, at = j / COLUMNS;
                    vec4 a = at < 4 ? a_low : a_high, b = at < 4 ? low[load] : high[load];
                    sums[m][j % COLUMNS] = fma(a[at % 4], b[at % 4], sums[m][j % COLUMNS]);
                }
            } else if (!RAGGED_K || k < K) {
                float a = load_float(matrix_base[A], A_TYPE, matrix_offset(A, min(first_m + m, count - 1), k));
                sums[m] = fma(vec4(a), low[step], sums[m]);
            }
        }
    }

    // Member m finishes row m. Rows shift through sums[0], since many unrolled barriers stall a compiler.
    const uint GAP = SPACING > SUBGROUP ? SPACING : SUBGROUP, SPAN = MEMBERS * SPACING;
    vec4 own = vec4(0);
    [[dont_unroll]] for (uint m = 0; m < TILE_M; m++) {
        vec4 total = sums[0];
        [[unroll]] for (uint i = 1; i < TILE_M; i++) sums[i - 1] = sums[i];
        [[unroll]] for (uint i = 0; i < COLUMNS; i++)
            total[i] = team_sum(total[i], min(SPAN, GAP) / SPACING, SPACING);
        if (SPAN > GAP) {
            if (m > 0) barrier();
            partials[thread] = total;
            barrier();
            total = vec4(0);
            if (member == m)
                for (uint i = 0; i < SPAN / GAP; i++) total += partials[thread / SPAN * SPAN + thread % SPACING + i * GAP];
        }
        if (member == m) own = total;
    }
    if (member < TILE_M && first_m + member < count && n < N)
        finish4((batch * count + first_m + member) * N + n, own, min(COLUMNS, N - n), WIDTH);
}
