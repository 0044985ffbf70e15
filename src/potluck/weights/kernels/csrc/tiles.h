/* Products with many rows. A chunk of PANEL weight rows is unpacked and transposed once, so that each lane of
 * a vector serves one output, and then meets every row of x. Nothing here depends on where a format keeps
 * its bits. */
enum { PANEL = TILE_VECTORS * LANES, WORDS = sizeof(Chunk) / 4, FACTORS = CHUNK / 4 };

typedef vi Panel[WORDS][TILE_VECTORS]; /* by word of a Chunk, then by output */
typedef vf Outputs[TILE_VECTORS];      /* of one row of x */

#ifdef __clang__
#define INTERLEAVE(a, b, half) EACH_LANE(vi, (i % 2 ? b : a)[half * LANES / 2 + i / 2])
#else
#define INTERLEAVE(a, b, half) \
    __builtin_shuffle(a, b, EACH_LANE(vi, i % 2 * LANES + half * LANES / 2 + i / 2))
#endif

static void transpose(const Chunk *chunks, int words, Panel panel) {
    for (int v = 0; v < TILE_VECTORS; v++)
        for (int word = 0; word < words; word += LANES) {
            vi square[LANES], next[LANES];
            UNROLLED for (int r = 0; r < LANES; r++)
                square[r] = LOAD(vi, (const char *)(chunks + v * LANES + r) + 4 * word);
            UNROLLED for (int pass = 0; pass < __builtin_ctz(LANES); pass++) {
                UNROLLED for (int r = 0; r < LANES / 2; r++) {
                    next[2 * r] = INTERLEAVE(square[r], square[r + LANES / 2], 0);
                    next[2 * r + 1] = INTERLEAVE(square[r], square[r + LANES / 2], 1);
                }
                UNROLLED for (int r = 0; r < LANES; r++) square[r] = next[r];
            }
            UNROLLED for (int r = 0; r < LANES; r++) panel[word + r][v] = square[r];
        }
}

#define EACH_OF_TILE \
    UNROLLED for (int r = 0; r < TILE_ROWS; r++) UNROLLED for (int v = 0; v < TILE_VECTORS; v++)

/* Without this, GCC makes all of a group's products before it adds any, and runs out of registers. */
#ifdef __x86_64__
#define IN_ORDER(sum) __asm__("" : "+v"(sum))
#elif defined(__aarch64__)
#define IN_ORDER(sum) __asm__("" : "+w"(sum))
#else
#define IN_ORDER(sum)
#endif

/* Adds to y the product of a panel with TILE_ROWS rows. A sum has room for `steps` words. */
INLINE void add_tile(Panel panel, const Chunk *x, Outputs *y, int group, int steps, int is_signed) {
    int groups = CHUNK / group, words = group / 4;
    Outputs totals[TILE_ROWS];
    EACH_OF_TILE totals[r][v] = y[r][v];
    ROLLED for (int g = 0; g < groups; g++) {
        vi whole[TILE_ROWS][TILE_VECTORS] = {0};
        ROLLED for (int first = 0; first < words; first += steps) {
            vi sums[TILE_ROWS][TILE_VECTORS] = {0};
            UNROLLED for (int step = 0; step < steps; step++) {
                int word = g * words + first + step;
                EACH_OF_TILE {
                    vi four = LOAD(int32_t, x[r].bytes + 4 * word) - (vi){0};
                    sums[r][v] = add_products(sums[r][v], (vb)panel[word][v], (vb)four, is_signed);
                    IN_ORDER(sums[r][v]);
                }
            }
            EACH_OF_TILE whole[r][v] += finish_sums(sums[r][v]);
        }
        EACH_OF_TILE {
            vf scale = (vf)panel[FACTORS + g][v] * x[r].factors[g];
            totals[r][v] = muladd(to_float(whole[r][v]), scale, totals[r][v]);
            vf offset = (vf)panel[FACTORS + groups + g][v];
            totals[r][v] = muladd(offset, splat(x[r].factors[groups + g]), totals[r][v]);
        }
    }
    EACH_OF_TILE y[r][v] = totals[r][v];
}

INLINE void add_tiles(const Format *f, Panel panel, const Chunk *x, int64_t rows, Outputs *y) {
    int steps = f->group / 4, largest = stays_signed(f) ? 128 : f->highest - f->lowest;
    UNROLLED for (int halving = 0; halving < 3; halving++)
        if (SUMS_IN_16_BITS && steps * 2 * largest * 127 > INT16_MAX) steps /= 2;
    for (int64_t row = 0; row < rows; row += TILE_ROWS)
        add_tile(panel, x + row, y + row, f->group, steps, stays_signed(f));
}
