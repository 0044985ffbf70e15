// Attention's products without matrix units. A team of LANES threads lies across the depth of HELD own rows.
//
// Each thread ends up with the scores of every LANES-th streamed row. To get there with one shuffle for each
// partial score, the lanes take those rows in different orders: at step j, lane l works for lane l ^ j.

layout(constant_id = 240) const uint HELD = 1;
layout(constant_id = 241) const uint LANES = 1;  // A power of two, up to SUBGROUP and TILE.
layout(constant_id = 242) const uint UNROLL = 1;  // Steps. Divides LANES.

const int TOP = 4;
const uint ACROSS = TILE / LANES, SLICE_0 = WORDS_0 / LANES, SLICE_1 = WORDS_1 / LANES;
const uint OWN_WORDS_0 = HELD * SLICE_0, OWN_WORDS_1 = HELD * SLICE_1, SUMMED_SLICE = SUMMED_WORDS / LANES;
const uint QUADS = WORD / 4, SUMS = HELD * SUMMED_SLICE * QUADS;

uvec4 own[OWN_WORDS_0 + OWN_WORDS_1];
float scores[2 * HELD * ACROSS], best[HELD], totals[HELD];
vec4 sums[SUMS];
uint lane, team;

uint own_row(uint r) { return team * HELD + r; }
uint tile_row(uint r, uint c) { return c * LANES + lane; }
uint tile_word(uint side, uint row, uint word) { return side * TILE * WORDS_0 + row * words_of(side) + word; }

// The row and word that go in a side's place i of `own`.
uvec2 own_place(uint side, uint i) {
    uint slice = side == 0 ? SLICE_0 : SLICE_1;
    return uvec2(own_row(i / slice), i % slice * LANES + lane);
}

void start() {
    lane = thread_index() % LANES, team = thread_index() / LANES;
    [[unroll]] for (uint i = 0; i < SUMS; i++) sums[i] = vec4(0);
}

void settle_own(uint side) {}

#ifdef PACKED
// Short sums are in fp16, two at a time. Factors are below 2^TOP, so 128 products cannot overflow.
const bool HALF_SUMS = true;
#define Partial f16vec2
#define PAIR(bits) unpackFloat2x16(bits)
Partial add_products(uvec4 a, uvec4 b, Partial sum) {
    return fma(PAIR(a.x), PAIR(b.x), fma(PAIR(a.y), PAIR(b.y), fma(PAIR(a.z), PAIR(b.z), fma(PAIR(a.w), PAIR(b.w), sum))));
}
float widened(Partial sum) { return float(sum.x + sum.y); }
#else
const bool HALF_SUMS = false;
#define Partial float
Partial add_products(uvec4 a_bits, uvec4 b_bits, Partial sum) {
    vec4 a = uintBitsToFloat(a_bits), b = uintBitsToFloat(b_bits);
    return fma(a.x, b.x, fma(a.y, b.y, fma(a.z, b.z, fma(a.w, b.w, sum))));
}
float widened(Partial sum) { return sum; }
#endif

void multiply(uint side) {
    uint slice = side == 0 ? SLICE_0 : SLICE_1, first = side * HELD * ACROSS;
    [[unroll]] for (uint i = 0; i < HELD * ACROSS; i++) scores[first + i] = 0.0;
    [[dont_unroll]] for (uint first_step = 0; first_step < LANES; first_step += UNROLL) {
        [[unroll]] for (uint n = 0; n < UNROLL * ACROSS; n++) {
            uint j = first_step + n / ACROSS, c = n % ACROSS;
            Partial partial[HELD];
            [[unroll]] for (uint r = 0; r < HELD; r++) partial[r] = Partial(0);
            [[unroll]] for (uint i = 0; i < slice; i++) {
                uvec4 word = tiles[tile_word(side, lane ^ j, lane) + c * LANES * words_of(side) + i * LANES];
                [[unroll]] for (uint r = 0; r < HELD; r++)
                    partial[r] = add_products(own[side * OWN_WORDS_0 + r * slice + i], word, partial[r]);
            }
            [[unroll]] for (uint r = 0; r < HELD; r++)
                scores[first + r * ACROSS + c] += LANES == 1 ? widened(partial[r]) : subgroupShuffleXor(widened(partial[r]), j);
        }
    }
}

// Adds the streamed rows to the sums, weighted by the first side's scores.
void accumulate() {
    uint weights[HELD * ACROSS];
#ifdef PACKED
    f16vec2 partial[SUMS * 2];
    [[unroll]] for (uint i = 0; i < SUMS * 2; i++) partial[i] = f16vec2(0);
    [[unroll]] for (uint i = 0; i < HELD * ACROSS; i++) weights[i] = packFloat2x16(f16vec2(scores[i]));
#else
    [[unroll]] for (uint i = 0; i < HELD * ACROSS; i++) weights[i] = floatBitsToUint(scores[i]);
#endif
    [[dont_unroll]] for (uint first_step = 0; first_step < LANES; first_step += UNROLL) {
        [[unroll]] for (uint n = 0; n < UNROLL * ACROSS; n++) {
            uint j = first_step + n / ACROSS, c = n % ACROSS;
            uint weight[HELD];
            [[unroll]] for (uint r = 0; r < HELD; r++)
                weight[r] = LANES == 1 ? weights[r * ACROSS + c] : subgroupShuffleXor(weights[r * ACROSS + c], j);
            [[unroll]] for (uint i = 0; i < SUMMED_SLICE; i++) {
                uvec4 word = tiles[tile_word(SUMMED, lane ^ j, lane) + c * LANES * SUMMED_WORDS + i * LANES];
                [[unroll]] for (uint r = 0; r < HELD; r++) {
                    uint at = r * SUMMED_SLICE + i;
#ifdef PACKED
                    [[unroll]] for (uint k = 0; k < 4; k++) partial[4 * at + k] = fma(PAIR(weight[r]), PAIR(word[k]), partial[4 * at + k]);
#else
                    sums[at] = fma(vec4(uintBitsToFloat(weight[r])), uintBitsToFloat(word), sums[at]);
#endif
                }
            }
        }
    }
#ifdef PACKED
    [[unroll]] for (uint i = 0; i < SUMS; i++) sums[i] += vec4(partial[2 * i], partial[2 * i + 1]);
#endif
}

void scale_sums(uint r, float factor) {
    [[unroll]] for (uint i = 0; i < SUMS / HELD; i++) sums[r * (SUMS / HELD) + i] *= factor;
}

// Each thread has the best of its own scores. This gives it the whole rows'.
void share_best() {
    [[dont_unroll]] for (uint distance = 1; distance < LANES; distance *= 2)
        [[unroll]] for (uint r = 0; r < HELD; r++) best[r] = max(best[r], subgroupShuffleXor(best[r], distance));
}

// Each thread has totalled its own scores. This gives it the whole rows' totals.
void add_totals() {
    [[dont_unroll]] for (uint distance = 1; distance < LANES; distance *= 2)
        [[unroll]] for (uint r = 0; r < HELD; r++) totals[r] += subgroupShuffleXor(totals[r], distance);
}

// The sums shift through the first, so that the program is compiled once.
void write_sums() {
    [[dont_unroll]] for (uint i = 0; i < SUMS; i++) {
        uvec2 at = own_place(SUMMED, i / QUADS);
        write_quad(at.x, at.y * QUADS + i % QUADS, sums[0]);
        [[unroll]] for (uint j = 1; j < SUMS; j++) sums[j - 1] = sums[j];
    }
}
