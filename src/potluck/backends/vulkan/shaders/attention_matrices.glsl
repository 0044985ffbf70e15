// Attention's products on matrix units, in fp16 with fp32 sums. A subgroup has BLOCK_M own rows.
//
// Vulkan does not say which elements of a matrix a thread holds, so the shader finds out, by loading a matrix
// of numbered elements. Scores can then be masked and turned into weights where they are, in registers.

layout(constant_id = 241) const uint BLOCK_M = 16;  // The device's own shape: 8 or 16 each way.
layout(constant_id = 242) const uint BLOCK_N = 16;
layout(constant_id = 243) const uint BLOCK_K = 16;
layout(constant_id = 244) const bool IN_PLACE = true;  // Weights may stay in registers, if the layouts allow.

#define Sums coopmat<float, gl_ScopeSubgroup, BLOCK_M, BLOCK_N, gl_MatrixUseAccumulator>
#define Left coopmat<float16_t, gl_ScopeSubgroup, BLOCK_M, BLOCK_K, gl_MatrixUseA>
#define Right coopmat<float16_t, gl_ScopeSubgroup, BLOCK_K, BLOCK_N, gl_MatrixUseB>
#define ROW_MAJOR gl_CooperativeMatrixLayoutRowMajor

const int TOP = 14;  // Factors are below 2^TOP.
const bool HALF_SUMS = false;
// Each of a thread's elements of a block counts as a row of its own, though some are in the same row.
const uint HELD = BLOCK_M * BLOCK_N / SUBGROUP, ACROSS = TILE / BLOCK_N;
const uint STEP_WORDS = BLOCK_K / 8, STEPS_0 = WORDS_0 / STEP_WORDS, STEPS_1 = WORDS_1 / STEP_WORDS;
const uint COLUMNS = SUMMED_WORDS * 8 / BLOCK_N, TILE_STEPS = TILE / BLOCK_K;
// Own rows arrive in pieces of BLOCK_M rows by two words, of which a thread loads PIECE_LOADS words.
const uint PIECE_LOADS = (2 * BLOCK_M + SUBGROUP - 1) / SUBGROUP;
const uint OWN_WORDS_0 = WORDS_0 / 2 * PIECE_LOADS, OWN_WORDS_1 = WORDS_1 / 2 * PIECE_LOADS;
// Before the first tile and after the last, each subgroup passes blocks through its own part of `tiles`.
const uint QUADS = BLOCK_N / 4, SPILL_LINE = 5, SPILL = BLOCK_M * SPILL_LINE;

// Weights, where they cannot stay in registers. A matrix must start at a multiple of 16 bytes, but NVIDIA aligns
// this array only to its elements. So the size of every shared array is such a multiple.
shared float16_t passed[THREADS / SUBGROUP * BLOCK_M * BLOCK_K];
shared uint maxima[OWN];  // Of each row's scores so far, as `ordered` gives them.

uvec4 own[OWN_WORDS_0 + OWN_WORDS_1];
Left own_blocks[STEPS_0 + STEPS_1];
float scores[2 * HELD * ACROSS], best[HELD], totals[HELD];
Sums sums[COLUMNS];
uint numbers[HELD];  // Of this thread's elements of a block of sums, in row-major order.
bool in_place;
uint spill;

uint own_row(uint r) { return gl_SubgroupID * BLOCK_M + numbers[r] / BLOCK_N; }
uint tile_row(uint r, uint c) { return c * BLOCK_N + numbers[r] % BLOCK_N; }

// A line has one word to spare, so that eight lines start in different banks.
uint line_of(uint side) { return words_of(side) + 1; }
uint tile_word(uint side, uint row, uint word) { return side * TILE * line_of(0) + row * line_of(side) + word; }

uint place_in_piece(uint i) { return (i % PIECE_LOADS * SUBGROUP + gl_SubgroupInvocationID) % (2 * BLOCK_M); }

// The row and word that go in a side's place i of `own`.
uvec2 own_place(uint side, uint i) {
    return uvec2(gl_SubgroupID * BLOCK_M + place_in_piece(i) / 2, i / PIECE_LOADS * 2 + place_in_piece(i) % 2);
}

// Floats as whole numbers in the same order.
uint ordered(float x) { return floatBitsToUint(x) ^ (floatBitsToInt(x) < 0 ? ~0u : 1u << 31); }
float unordered(uint bits) { return uintBitsToFloat(bits ^ (int(bits) < 0 ? 1u << 31 : ~0u)); }

void start() {
    for (uint i = thread_index(); PASS == FORWARD && i < OWN; i += THREADS) maxima[i] = ordered(LOWEST);
    spill = gl_SubgroupID * SPILL;
    uint first_passed = gl_SubgroupID * BLOCK_M * BLOCK_K;
    for (uint i = gl_SubgroupInvocationID; i < BLOCK_M * QUADS; i += SUBGROUP)
        tiles[spill + i] = floatBitsToUint(vec4(4 * i + uvec4(0, 1, 2, 3)));
    for (uint i = gl_SubgroupInvocationID; i < BLOCK_M * BLOCK_K; i += SUBGROUP) passed[first_passed + i] = float16_t(i);
    subgroupBarrier();
    Sums numbered;
    Left left;
    coopMatLoad(numbered, tiles, spill, QUADS, ROW_MAJOR);
    coopMatLoad(left, passed, first_passed, BLOCK_K, ROW_MAJOR);
    subgroupBarrier();
    in_place = IN_PLACE && BLOCK_K == BLOCK_N && left.length() == HELD;
    [[unroll]] for (uint e = 0; e < HELD; e++) {
        numbers[e] = uint(numbered[e]) % (BLOCK_M * BLOCK_N);
        if (in_place) in_place = float(left[e]) == numbered[e];
    }
    in_place = subgroupAll(in_place);
    [[unroll]] for (uint i = 0; i < COLUMNS; i++) sums[i] = Sums(0.0);
}

// Turns a side's loaded words into matrices.
void settle_own(uint side) {
    const uint STEPS = 2 / STEP_WORDS;
    [[unroll]] for (uint piece = 0; piece < words_of(side) / 2; piece++) {
        [[unroll]] for (uint i = 0; i < PIECE_LOADS; i++) {
            uint place = place_in_piece(i);
            if (gl_SubgroupInvocationID < 2 * BLOCK_M)
                tiles[spill + place / 2 * SPILL_LINE + place % 2] = own[side * OWN_WORDS_0 + piece * PIECE_LOADS + i];
        }
        subgroupBarrier();
        [[unroll]] for (uint i = 0; i < STEPS; i++)
            coopMatLoad(own_blocks[side * STEPS_0 + piece * STEPS + i], tiles, spill + i, SPILL_LINE, ROW_MAJOR);
        subgroupBarrier();
    }
}

void multiply(uint side) {
    uint steps = side == 0 ? STEPS_0 : STEPS_1;
    [[unroll]] for (uint c = 0; c < ACROSS; c++) {
        Sums products = Sums(0.0);
        [[unroll]] for (uint k = 0; k < steps; k++) {
            Right right;
            coopMatLoad(right, tiles, tile_word(side, c * BLOCK_N, k * STEP_WORDS), line_of(side), gl_CooperativeMatrixLayoutColumnMajor);
            products = coopMatMulAdd(own_blocks[side * STEPS_0 + k], right, products);
        }
        [[unroll]] for (uint r = 0; r < HELD; r++) scores[(side * HELD + r) * ACROSS + c] = products[r];
    }
}

// Adds the streamed rows to the sums, weighted by the first side's scores.
void accumulate() {
    Left weights[TILE_STEPS];
    if (in_place) {
        [[unroll]] for (uint i = 0; i < TILE_STEPS; i++) {
            weights[i] = Left(0.0);
            [[unroll]] for (uint e = 0; e < HELD; e++)
                weights[i][e] = float16_t(scores[e * ACROSS + i]);
        }
    } else {
        const uint SIDE_BY_SIDE = BLOCK_K / BLOCK_N;
        uint first = gl_SubgroupID * BLOCK_M * BLOCK_K;
        [[unroll]] for (uint i = 0; i < TILE_STEPS; i++) {
            [[unroll]] for (uint j = 0; j < SIDE_BY_SIDE * HELD; j++) {
                uint e = j % HELD, c = j / HELD;
                float weight = scores[e * ACROSS + i * SIDE_BY_SIDE + c];
                passed[first + numbers[e] / BLOCK_N * BLOCK_K + tile_row(e, c)] = float16_t(weight);
            }
            subgroupBarrier();
            coopMatLoad(weights[i], passed, first, BLOCK_K, ROW_MAJOR);
            subgroupBarrier();
        }
    }
    [[unroll]] for (uint k = 0; k < TILE_STEPS; k++) {
        [[unroll]] for (uint j = 0; j < COLUMNS; j++) {
            Right right;
            coopMatLoad(right, tiles, tile_word(SUMMED, k * BLOCK_K, j * BLOCK_N / 8), line_of(SUMMED), ROW_MAJOR);
            sums[j] = coopMatMulAdd(weights[k], right, sums[j]);
        }
    }
}

void scale_sums(uint r, float factor) {
    [[unroll]] for (uint j = 0; j < COLUMNS; j++) sums[j][r] *= factor;
}

// Each element has the best of its own scores. This gives it the whole row's so far.
void share_best() {
    [[unroll]] for (uint r = 0; r < HELD; r++) atomicMax(maxima[own_row(r)], ordered(best[r]));
    subgroupBarrier();
    [[unroll]] for (uint r = 0; r < HELD; r++) best[r] = unordered(maxima[own_row(r)]);
}

// Each element has totalled its own scores. This gives it the whole row's total.
void add_totals() {
    Sums block = Sums(0.0);
    [[unroll]] for (uint e = 0; e < HELD; e++) block[e] = totals[e];
    coopMatStore(block, tiles, spill, SPILL_LINE, ROW_MAJOR);
    subgroupBarrier();
    for (uint row = gl_SubgroupInvocationID; row < BLOCK_M; row += SUBGROUP) {
        vec4 sum = vec4(0);
        [[unroll]] for (uint i = 0; i < QUADS; i++) sum += uintBitsToFloat(tiles[spill + row * SPILL_LINE + i]);
        tiles[spill + row * SPILL_LINE] = uvec4(floatBitsToUint(sum.x + sum.y + sum.z + sum.w));
    }
    subgroupBarrier();
    [[unroll]] for (uint e = 0; e < HELD; e++)
        totals[e] = uintBitsToFloat(tiles[spill + numbers[e] / BLOCK_N * SPILL_LINE].x);
    subgroupBarrier();
}

void write_sums() {
    // The loop is too large to unroll, and one varying index into `sums` would move them all out of registers.
    [[dont_unroll]] for (uint i = 0; i < COLUMNS; i++) {
        [[unroll]] for (uint j = 0; j < COLUMNS; j++)
            if (j == i) coopMatStore(sums[j], tiles, spill, SPILL_LINE, ROW_MAJOR);
        subgroupBarrier();
        [[dont_unroll]] for (uint quad = gl_SubgroupInvocationID; quad < BLOCK_M * QUADS; quad += SUBGROUP) {
            uint row = gl_SubgroupID * BLOCK_M + quad / QUADS;
            write_quad(row, i * QUADS + quad % QUADS, uintBitsToFloat(tiles[spill + quad / QUADS * SPILL_LINE + quad % QUADS]));
        }
        subgroupBarrier();
    }
}
