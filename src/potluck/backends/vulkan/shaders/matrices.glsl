// The operands of C[b, m, n] = sum over k of A[b, m, k] * B[b, n, k], with any strides.
// M is `count`. The batch has two axes. For a convolution, B is the windows of an image, never stored.

SIZE(uint, N, 210);
SIZE(uint, K, 211);
SIZE(uint, INNER_BATCH, 212);
SIZE(uint, ALL_K, 216);  // If it varies, the inner batch is parts of one sum this long, and the last are short.
layout(constant_id = 213) const uint TILE_M = 64;
layout(constant_id = 214) const uint TILE_N = 64;
layout(constant_id = 215) const uint TILE_K = 16;

// ALONG_K says which axis loads follow, and RUN how many elements one aligned load may take along it.
#define MATRIX(X, id) \
    layout(constant_id = id) const uint X##_TYPE = F32; \
    SIZE(int, X##_OUTER, id + 1); \
    SIZE(int, X##_INNER, id + 2); \
    SIZE(int, X##_ROW, id + 3); \
    SIZE(int, X##_DEPTH, id + 4); \
    layout(constant_id = id + 5) const bool X##_ALONG_K = true; \
    SIZE(uint, X##_RUN, id + 6);
MATRIX(A, 220)
MATRIX(B, 230)

// With PICKED_FROM matrices of B, a list says which each batch takes. Past the last, the batch is left out.
layout(constant_id = 262) const uint PICKED_FROM = 0;
layout(constant_id = 263) const uint PICK_TYPE = I64;
layout(constant_id = 264) const int PICK_STRIDE = 1;
// In the list's place may be a count: of the rows that are needed, or of the terms of K that are not 0.
layout(constant_id = 265) const uint NEEDED = 0;
const uint NEEDED_ROWS = 1, NEEDED_TERMS = 2;

layout(constant_id = 240) const bool WINDOWS = false;  // Then B_DEPTH is the stride of a channel.
#define IMAGE_AXIS(X, id) \
    SIZE(int, X##_SIZE, id); \
    SIZE(int, X##_PITCH, id + 1); \
    layout(constant_id = id + 2) const int X##_KERNEL = 1; \
    layout(constant_id = id + 3) const int X##_STRIDE = 1; \
    layout(constant_id = id + 4) const int X##_PADDING = 0; \
    layout(constant_id = id + 5) const int X##_DILATION = 1; \
    layout(constant_id = id + 6) const int X##_SPREAD = 1;  /* Gaps between pixels, when transposed. */
IMAGE_AXIS(Y, 241)
IMAGE_AXIS(X, 251)
SIZE(uint, OUTPUT_WIDTH, 260);
SIZE(uint, OUTPUT_WIDTH_INVERSE, 261);

const uint A = 0, B = 1;
#define RAGGED_K (VARIES(K_CODE) || K % TILE_K != 0)  // The last tile may overhang.
#define WHOLE_N (!VARIES(N_CODE) && N % TILE_N == 0)  // No tile overhangs N.
uint TILES_K = (K + TILE_K - 1) / TILE_K;

uint batch, first_m, first_n;
uint64_t matrix_base[2];

// Finds this workgroup's tile. Tiles go in bands of 8 rows, so that those that run together share the cache.
// It is false if there is none.
bool locate_tile() {
    if (group_index() >= groups) return false;
    uint tiles_m = (count + TILE_M - 1) / TILE_M, tiles_n = (N + TILE_N - 1) / TILE_N;
    uint tile = group_index() % (tiles_m * tiles_n);
    batch = group_index() / (tiles_m * tiles_n);
    uint band = tile / (8 * tiles_n) * 8, within = tile % (8 * tiles_n), height = min(8, tiles_m - band);
    first_m = (band + within % height) * TILE_M;
    first_n = within / height * TILE_N;
    int outer = int(batch / INNER_BATCH), inner = int(batch % INNER_BATCH);
    if (VARIES(ALL_K_CODE)) {
        K = min(K, ALL_K - min(inner * K, ALL_K));
        TILES_K = (K + TILE_K - 1) / TILE_K;
    }
    if (NEEDED == NEEDED_ROWS && first_m >= Word(address[OPERANDS + 2]).value) return false;
    if (NEEDED == NEEDED_TERMS) {
        K = min(K, (Word(address[OPERANDS + 2]).value + 7) / 8 * 8);  // A load takes up to eight.
        TILES_K = (K + TILE_K - 1) / TILE_K;
    }
    matrix_base[A] = element(address[OPERANDS], A_TYPE, outer * A_OUTER + inner * A_INNER);
    if (PICKED_FROM > 0) outer = int(Word(element(address[OPERANDS + 2], PICK_TYPE, outer * PICK_STRIDE)).value);
    matrix_base[B] = element(address[OPERANDS + 1], B_TYPE, outer * B_OUTER + inner * B_INNER);
    return PICKED_FROM == 0 || uint(outer) < PICKED_FROM;
}

bool along_k(uint side) { return side == A ? A_ALONG_K : B_ALONG_K; }
uint type_of(uint side) { return side == A ? A_TYPE : B_TYPE; }
uint first_row(uint side) { return side == A ? first_m : first_n; }
uint rows_of(uint side) { return side == A ? count : N; }
int matrix_offset(uint side, uint row, uint k) {
    return side == A ? int(row) * A_ROW + int(k) * A_DEPTH : int(row) * B_ROW + int(k) * B_DEPTH;
}

float load_window(uint n, uint k) {
    uint area = uint(Y_KERNEL * X_KERNEL), tap = k % area;
    uint line = VARIES(OUTPUT_WIDTH_CODE) ? divided(n, OUTPUT_WIDTH, OUTPUT_WIDTH_INVERSE) : n / OUTPUT_WIDTH;
    int y = int(line) * Y_STRIDE - Y_PADDING + int(tap / uint(X_KERNEL)) * Y_DILATION;
    int x = int(n - line * OUTPUT_WIDTH) * X_STRIDE - X_PADDING + int(tap % uint(X_KERNEL)) * X_DILATION;
    uvec2 spread = uvec2(Y_SPREAD, X_SPREAD), pixel = uvec2(y, x) / spread;
    bool inside = min(y, x) >= 0 && pixel * spread == uvec2(y, x) && pixel.x < Y_SIZE && pixel.y < X_SIZE;
    if (!inside || n >= N || k >= K) return 0.0;
    return load_float(matrix_base[B], B_TYPE, int(k / area) * B_DEPTH + int(pixel.x) * Y_PITCH + int(pixel.y) * X_PITCH);
}

uint run_of(uint side) { return side == A ? A_RUN : B_RUN; }

// Where to load `run` elements in place of those at `row`: rows past the end repeat earlier ones.
uint existing_row(uint side, uint row, uint run) {
    return side == B && WHOLE_N ? row : min(row, rows_of(side) - (along_k(side) ? 1 : run));
}

// Four elements along the side's own axis, in one load if `wide`.
// Elements past K are 0 where `padded`. Otherwise they mean nothing, and the loads need no branch.
vec4 load_matrix4(uint side, uint row, uint k, bool wide, bool padded) {
    if (side == B && WINDOWS) return vec4(load_window(row, k), load_window(row + 1, k), load_window(row + 2, k), load_window(row + 3, k));
    if (RAGGED_K && padded && k >= K) return vec4(0);
    if (RAGGED_K && !padded) k = min(k, K - (wide && along_k(side) ? 4 : 1));
    uint type = type_of(side);
    row = existing_row(side, row, wide ? 4 : 1);
    if (wide) return load_float4(matrix_base[side], type, matrix_offset(side, row, k));
    int stride = along_k(side) ? matrix_offset(side, 0, 1) : matrix_offset(side, 1, 0);
    return gather_float4(matrix_base[side], type, matrix_offset(side, row, k), stride, along_k(side) ? K - k : rows_of(side) - row);
}

layout(buffer_reference, std430, buffer_reference_align = 16) readonly buffer OperandWord { uvec4 value; };

// A word is eight 16-bit elements along the side's own axis, which are aligned and end within K.
uint64_t word_address(uint side, uint row, uint k) {
    return element(matrix_base[side], type_of(side), matrix_offset(side, existing_row(side, row, 8), k));
}
uvec4 load_word(uint64_t at) { return OperandWord(at).value; }

// The inverse of `decode_pairs`. A driver may round either way.
uvec2 encode_pairs(uint type, vec4 x) {
    if (type == F16) return uvec2(packHalf2x16(x.xy), packHalf2x16(x.zw));
    return floatBitsToUint(x.xz) >> 16 | (floatBitsToUint(x.yw) & 0xFFFF0000u);
}

// The bits of eight 16-bit elements that are aligned in runs of `run`. Those past K are 0.
uvec4 load_matrix8(uint side, uint row, uint k, uint run) {
    if (run == 8) return RAGGED_K && k >= K ? uvec4(0) : load_word(word_address(side, row, k));
    vec4 low = load_matrix4(side, row, k, run == 4, true);
    vec4 high = load_matrix4(side, row + (along_k(side) ? 0 : 4), k + (along_k(side) ? 4 : 0), run == 4, true);
    return uvec4(encode_pairs(type_of(side), low), encode_pairs(type_of(side), high));
}

// Calls `function(X, k, run)` with a constant run. One that varies is tested once for many loads, so that they overlap.
#define WITH_RUN(function, X, k) { if (X##_RUN == 8) function(X, k, 8); else function(X, k, VARIES(X##_RUN_CODE) ? 1 : X##_RUN); }

// The base-2 logarithm, rounded down, and its inverse for powers from -126 to 127. Both are exact.
int exponent_of(float magnitude) { return (floatBitsToInt(magnitude) >> 23) - 127; }
vec4 powers_of_two(ivec4 powers) { return intBitsToFloat(powers + 127 << 23); }

void finish_row4(uint m, uint n, vec4 sums, uint width) {
    if (m < count && n < N) finish4((batch * count + m) * N + n, sums, N - n, width);
}

// The end of a kernel whose threads each sum QUADS_M by QUADS_N blocks of 4 by 4.
// A block's rows shift through its first, so that the program is compiled a quarter as often.
#define FINISH_QUADS(width) \
    [[dont_unroll]] for (uint row = 0; row < 4; row++) { \
        [[unroll]] for (uint block = 0; block < QUADS_M * QUADS_N; block++) { \
            uint i = block / QUADS_N, j = block % QUADS_N, first = i * 4 * QUADS_N + j; \
            finish_row4(first_m + (i * THREADS_M + quad_m) * 4 + row, first_n + (j * THREADS_N + quad_n) * 4, sums[first], width); \
            [[unroll]] for (uint next = 1; next < 4; next++) sums[first + (next - 1) * QUADS_N] = sums[first + next * QUADS_N]; \
        } \
    }
