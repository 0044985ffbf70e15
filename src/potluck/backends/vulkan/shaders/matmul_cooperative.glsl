// A tiled product of 16-bit matrices with fp32 sums, on a device's matrix units. The file that includes this
// names the units' type, as `Element` and as the code ELEMENT.
//
// Shared memory holds each tile in its operand's own order, eight elements to a word. It holds one
// tile, not two: NVIDIA runs only as many workgroups on a core as fit in 48 KiB together.

#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_KHR_shader_subgroup_basic : require
#pragma use_vulkan_memory_model
#include "memory.glsl"

// The program's latest wide result, if `size` is not 0. It is held back because a load cannot pass a store that
// may be to the same place: the program's inputs would arrive one after another, each with its full delay.
struct Held {
    uint64_t at;
    uint size;
    uvec4 bits;
} held = Held(0, 0, uvec4(0));
#define STORE_FOUR(at, size, bits) held = Held(at, size, bits)

#include "program.glsl"
#include "matrices.glsl"

layout(constant_id = 202) const uint SUBGROUP = 32;
layout(constant_id = 270) const uint BLOCKS_M = 1;  // A subgroup sums BLOCKS_M by BLOCKS_N blocks.
layout(constant_id = 271) const uint BLOCKS_N = 1;
layout(constant_id = 272) const uint SLICES = 1;  // Subgroups that share those blocks, and divide each tile's K.
layout(constant_id = 273) const uint BLOCK_M = 16;  // The device's own shape: 8 or 16 each way.
layout(constant_id = 274) const uint BLOCK_N = 16;
layout(constant_id = 275) const uint BLOCK_K = 16;

const uint SUBGROUPS = THREADS / SUBGROUP / SLICES, SUBGROUPS_M = TILE_M / BLOCK_M / BLOCKS_M;  // In a slice.
const uint LOADS_A = TILE_M * TILE_K / 8 / THREADS, LOADS_B = TILE_N * TILE_K / 8 / THREADS;
const uint LOADS = LOADS_A + LOADS_B;
// A line has one word to spare, so that eight lines start in different banks.
const uint LINE_A = (A_ALONG_K ? TILE_K : TILE_M) / 8 + 1, LINE_B = (B_ALONG_K ? TILE_K : TILE_N) / 8 + 1;
const uint SIZE_A = LINE_A * (A_ALONG_K ? TILE_M : TILE_K), SIZE_B = LINE_B * (B_ALONG_K ? TILE_N : TILE_K);
// Words through which a subgroup hands a row of blocks to the program.
const uint QUADS = BLOCKS_N * BLOCK_N / 4, SPILL = BLOCK_M * (QUADS + 1);
const uint ROUNDS = (BLOCK_M * QUADS + SLICES * SUBGROUP - 1) / (SLICES * SUBGROUP);
const uint TILE_WORDS = SIZE_A + SIZE_B, SPILL_WORDS = THREADS / SUBGROUP * SPILL;
const int ORDER_A = A_ALONG_K ? gl_CooperativeMatrixLayoutRowMajor : gl_CooperativeMatrixLayoutColumnMajor;
const int ORDER_B = B_ALONG_K ? gl_CooperativeMatrixLayoutColumnMajor : gl_CooperativeMatrixLayoutRowMajor;

shared uvec4 tiles[TILE_WORDS > SPILL_WORDS ? TILE_WORDS : SPILL_WORDS];
uvec4 staged[LOADS];  // The next tiles, on their way there.
uint slice, own, own_m, own_n;  // This subgroup's slice, its number there, and where its blocks start in the tile.

uint slot(uint side, uint row, uint k) {
    uint line = side == A ? LINE_A : LINE_B;
    return side * SIZE_A + (along_k(side) ? row * line + k / 8 : k * line + row / 8);
}

// The operand of a thread's load number i, and then the row and k within its tile.
uint side_of(uint i) { return i < LOADS_A ? A : B; }
uvec2 place(uint i) {
    uint side = side_of(i), words = (side == A ? LINE_A : LINE_B) - 1;
    // Where a thread's loads are whole lines apart, saying so lets one address in shared memory serve them all.
    uint earlier = (i - side * LOADS_A) * THREADS, lines = THREADS % (words == 4 ? 32 : words) == 0 ? earlier / words : 0;
    uint index = earlier - lines * words + gl_LocalInvocationIndex;
    uvec2 at = uvec2(index / words, index % words * 8);
    // Eight neighbours store together. If that is two lines, those four apart are in different banks.
    if (words == 4) at.x = (at.x & ~7u) | (at.x & 1u) << 2 | (at.x >> 1 & 3u);
    at.x += lines;
    return along_k(side) ? at : at.yx;
}

#include "matmul_scales.glsl"

void fetch_side(uint side, uint k, uint run) {
    [[unroll]] for (uint j = 0; j < (side == A ? LOADS_A : LOADS_B); j++) {
        uvec2 at = place(side * LOADS_A + j);
        staged[side * LOADS_A + j] = load_matrix8(side, first_row(side) + at.x, k + at.y, run);
    }
}

void fetch(uint k) {
    WITH_RUN(fetch_side, A, k)
    WITH_RUN(fetch_side, B, k)
}

// Where both operands are aligned, loads go through addresses that advance from tile to tile. Given only a formula,
// a compiler works each address out again in every round, while the matrix units wait.
uint64_t sources[LOADS];

void locate_sources() {
    [[unroll]] for (uint i = 0; i < LOADS; i++)
        sources[i] = word_address(side_of(i), first_row(side_of(i)) + place(i).x, place(i).y);
}

// Loads the tiles at `sources`, and moves those `step` along K.
void fetch_aligned(uint step) {
    [[unroll]] for (uint i = 0; i < LOADS; i++) {
        staged[i] = load_word(sources[i]);
        sources[i] = element(sources[i], F16, matrix_offset(side_of(i), 0, step));
    }
}

void publish() {
    [[unroll]] for (uint i = 0; i < LOADS; i++) {
        uvec2 at = place(i);
        tiles[slot(side_of(i), at.x, at.y)] = SCALED ? scaled_to_fp16(i) : staged[i];
    }
}

#define Sums coopmat<float, gl_ScopeSubgroup, BLOCK_M, BLOCK_N, gl_MatrixUseAccumulator>
#define MULTIPLY \
    [[unroll]] for (uint step = 0; step < TILE_K / SLICES; step += BLOCK_K) { \
        uint k = slice * (TILE_K / SLICES) + step; \
        coopmat<Element, gl_ScopeSubgroup, BLOCK_M, BLOCK_K, gl_MatrixUseA> a; \
        coopmat<Element, gl_ScopeSubgroup, BLOCK_K, BLOCK_N, gl_MatrixUseB> b[BLOCKS_N]; \
        [[unroll]] for (uint j = 0; j < BLOCKS_N; j++) \
            coopMatLoad(b[j], tiles, slot(B, own_n + j * BLOCK_N, k), LINE_B, ORDER_B); \
        [[unroll]] for (uint i = 0; i < BLOCKS_M; i++) { \
            coopMatLoad(a, tiles, slot(A, own_m + i * BLOCK_M, k), LINE_A, ORDER_A); \
            [[unroll]] for (uint j = 0; j < BLOCKS_N; j++) \
                sums[i * BLOCKS_N + j] = coopMatMulAdd(a, b[j], sums[i * BLOCKS_N + j]); \
        } \
    }

// Runs the program on this thread's four sums, in one round of the subgroup's row of blocks.
Held finish_spilled(uint block_row, uint round, bool whole) {
    held.size = 0;
    uint quad = (round * SLICES + slice) * SUBGROUP + gl_SubgroupInvocationID, row = quad / QUADS;
    if (SLICES * SUBGROUP > BLOCK_M * QUADS && row >= BLOCK_M) return held;
    vec4 four = uintBitsToFloat(tiles[own * SPILL + quad + row]);
    [[unroll]] for (uint other = 1; other < SLICES; other++)
        four += uintBitsToFloat(tiles[(other * SUBGROUPS + own) * SPILL + quad + row]);
    uint m = own_m + block_row * BLOCK_M + row, n = own_n + quad % QUADS * 4;
    if (SCALED) four = unscaled(four, m, n);
    if (whole) finish_wide((batch * count + first_m + m) * N + first_n + n, four);
    else finish_row4(first_m + m, first_n + n, four, WIDTH);
    return held;
}

void store_held(Held result) {
    if (result.size > 0) store_bits4(result.at, result.size, result.bits);
}

void main() {
    if (!locate_tile()) return;
    slice = SLICES > 1 ? gl_SubgroupID / SUBGROUPS : 0;
    own = gl_SubgroupID - slice * SUBGROUPS;
    own_m = own % SUBGROUPS_M * BLOCKS_M * BLOCK_M;
    own_n = own / SUBGROUPS_M * BLOCKS_N * BLOCK_N;

    Sums sums[BLOCKS_M * BLOCKS_N];
    if (SCALED) guess_scales();
    do {
        [[unroll]] for (uint i = 0; i < BLOCKS_M * BLOCKS_N; i++) sums[i] = Sums(0.0);
        // The last tile, which may overhang K, goes first, so that the loop's loads need no test.
        uint last = (max(TILES_K, 1) - 1) * TILE_K;
        fetch(last);
        publish();
        if (A_RUN == 8 && B_RUN == 8 && last > 0) {
            // A tile's loads start as soon as its registers are free, a whole round before it is multiplied.
            locate_sources();
            fetch_aligned(TILE_K < last ? TILE_K : 0);
            barrier();
            [[dont_unroll]] for (uint k = 0; k < last; k += TILE_K) {
                MULTIPLY
                barrier();
                publish();
                fetch_aligned(k + 2 * TILE_K < last ? TILE_K : 0);
                barrier();
            }
        } else if (A_RUN != 8 || B_RUN != 8) {
            [[dont_unroll]] for (uint k = 0; k < last; k += TILE_K) {
                fetch(k);
                barrier();
                MULTIPLY
                barrier();
                publish();
            }
        }
        barrier();
        MULTIPLY
        barrier();
    } while (SCALED && corrected_scales());

    bool whole = WIDTH == 4 && first_m + TILE_M <= count && first_n + TILE_N <= N;
    // The loop is too large to unroll, and one varying index into `sums` would move them all out of registers.
    [[dont_unroll]] for (uint i = 0; i < BLOCKS_M; i++) {
        [[unroll]] for (uint j = 0; j < BLOCKS_M * BLOCKS_N; j++)
            if (j / BLOCKS_N == i)
                coopMatStore(sums[j], tiles, gl_SubgroupID * SPILL + j % BLOCKS_N * BLOCK_N / 4, QUADS + 1, gl_CooperativeMatrixLayoutRowMajor);
        if (SLICES > 1) barrier(); else subgroupBarrier();
        if (whole) {
            Held results[ROUNDS];
            [[unroll]] for (uint round = 0; round < ROUNDS; round++) results[round] = finish_spilled(i, round, true);
            [[unroll]] for (uint round = 0; round < ROUNDS; round++) store_held(results[round]);
        } else {
            [[dont_unroll]] for (uint round = 0; round < ROUNDS; round++) store_held(finish_spilled(i, round, false));
        }
        if (SLICES > 1) barrier(); else subgroupBarrier();
    }
}
