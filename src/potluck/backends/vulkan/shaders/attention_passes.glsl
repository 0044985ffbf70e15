// The loop over tiles, and all that happens to a score between the two products. See attention_tiles.glsl.
// A thread has the scores of HELD own rows, with ACROSS streamed rows each.

// ---- Which streamed rows matter

uvec2 reach;  // Some own row sees, or is seen by, each end of this range, and nothing outside it.
uvec2 clear;  // Within this range no score needs masking.
bool gaps;  // In a paged cache, some key in reach may be seen by no own row, and so may hold anything.

// Every bound is kept as a maximum, so that all start at 0. A least value is complemented.
const uint OWN_REACH = 0, OWN_CLEAR = 2, REACH = 4, CLEAR = 6, CLEAR_COUNT = 8, BOUNDS = 12;
shared uint bounds[BOUNDS];

void widen(uint bound, uvec2 range) { atomicMax(bounds[bound], ~range.x), atomicMax(bounds[bound + 1], range.y); }
uvec2 widened_to(uint bound) { return uvec2(~bounds[bound], bounds[bound + 1]); }
uvec2 overlap(uvec2 a, uvec2 b) { return uvec2(max(a.x, b.x), min(a.y, b.y)); }
bool is_empty(uvec2 range) { return range.x >= range.y; }
uint own_index(uint own) { return min(first_own + own, OWN_ROWS - 1); }  // Rows past the end repeat the last.
uint query_head(uint row) { return head * SHARING + row % SHARING; }

// Spans belong to queries and padding to keys. So one of them is read for the own rows, and the other is
// scanned over the streamed ones.
void survey() {
    uint streamed = OWNS_KEYS ? count : KEYS;
    bool scans = OWNS_KEYS ? HAS(SPANS) || CAUSAL : PADDING;
    for (uint i = thread_index(); i < BOUNDS; i += THREADS) bounds[i] = 0;
    barrier();
    for (uint own = thread_index(); own < OWN; own += THREADS) {
        float bias = OWNS_KEYS && PADDING ? bias_of(0, 0, own_index(own)) : 0.0;
        uvec2 span = OWNS_KEYS ? uvec2(0, streamed) : span_of(own_index(own) / SHARING);
        if (!is_empty(span) && bias != -INFINITY) widen(OWN_REACH, span);
        if (!is_empty(span)) widen(OWN_CLEAR, ~(bias == 0.0 ? span : uvec2(0)));
    }
    if (scans) {
        uvec2 keys = uvec2(first_own, min(first_own + OWN, KEYS)), some = uvec2(~0u, 0), every = some;
        uint cleared = 0;
        for (uint i = thread_index(); i < streamed; i += THREADS) {
            float bias = OWNS_KEYS ? 0.0 : bias_of(0, 0, i);
            uvec2 seen = OWNS_KEYS ? overlap(span_of(i), keys) : keys;
            if (OWNS_KEYS ? !is_empty(seen) : bias != -INFINITY) some = uvec2(min(some.x, i), i + 1);
            if (seen == keys && bias == 0.0) every = uvec2(min(every.x, i), i + 1), cleared++;
        }
        widen(REACH, some), widen(CLEAR, every), atomicAdd(bounds[CLEAR_COUNT], cleared);
    }
    barrier();
    reach = widened_to(OWN_REACH), clear = ~widened_to(OWN_CLEAR);
    gaps = HAS(PAGE_TABLE) && clear.x > clear.y;
    if (scans) {
        uvec2 every = widened_to(CLEAR);
        reach = overlap(reach, widened_to(REACH));
        clear = every.y - every.x == bounds[CLEAR_COUNT] ? overlap(clear, every) : uvec2(0);
    }
    if (is_empty(reach)) reach = uvec2(0);
    if (is_empty(clear) || (HAS(MASK) && !PADDING)) clear = uvec2(0);
    if (OWNS_KEYS) reach *= SHARING, clear *= SHARING;
}

// A bit for each row of a tile that lies in the range.
uint64_t bits_within(uint first, uvec2 range) {
    range = overlap(range, uvec2(first, first + TILE));
    return is_empty(range) ? 0ul : ~0ul >> 64 - (range.y - range.x) << range.x - first;
}

// ---- Keeping factors within fp16's range
//
// Where factors are fp16, each matrix is multiplied by 2^shift, which puts its largest element so far just
// below 2^TOP, and the shifts are undone in fp32. So bf16 keeps its range, and gradients neither overflow nor vanish.

const bool NARROW = WORD == 8;
const uint LEAST_LEVEL = 40;

// A finite x is below 2^(level - 127). Infinity and NaN wrap round to level 0.
uint level_of(float x) { return (floatBitsToUint(x) << 1) + (1u << 24) >> 24; }
int shift_for(uint level) { return TOP + 127 - int(level); }
float two_to(int power) { return intBitsToFloat(clamp(power + 127, 0, 254) << 23); }

uint subgroup_level(uint level) {
    [[dont_unroll]] for (uint distance = 1; distance < SUBGROUP; distance *= 2) level = max(level, subgroupShuffleXor(level, distance));
    return level;
}

bool is_shifted(uint type) { return NARROW && (type != F16 || HALF_SUMS); }

uint word_level(uvec4 bits, uint type) {
    uvec4 low = floatBitsToUint(quad_of(bits, type, 0)) << 1, high = floatBitsToUint(quad_of(bits, type, 1)) << 1;
    uvec4 most = max(low + (1u << 24), high + (1u << 24));
    return max(max(most.x, most.y), max(most.z, most.w)) >> 24;
}

// A loaded word as the products take it.
uvec4 as_factors(uvec4 bits, uint type, int shift) {
    if (!NARROW) return floatBitsToUint(quad_of(bits, type, 0));
    if (!is_shifted(type)) return bits;
    vec4 low = quad_of(bits, type, 0) * two_to(shift), high = quad_of(bits, type, 1) * two_to(shift);
    return uvec4(packHalf2x16(low.xy), packHalf2x16(low.zw), packHalf2x16(high.xy), packHalf2x16(high.zw));
}

// ---- Loading

const uint LOADS_0 = (TILE * WORDS_0 + THREADS - 1) / THREADS, LOADS_1 = (TILE * WORDS_1 + THREADS - 1) / THREADS;
// Scores are in units of ln 2, which exp2 takes, unless a mask adds numbers that could then overflow.
#define UNIT (HAS(MASK) && MASK_TYPE != U8 ? 1.0 : LOG2E.x)

shared uint tile_levels[4];  // Of each side.
shared vec2 tile_notes[TILE];  // Of streamed queries.
uvec4 staged[LOADS_0 + LOADS_1];
vec2 staged_notes;
int own_shift[2], tile_shift[2];

uint type_of(bool keys, uint side) { return keys ? (side == 0 ? KEY_TYPE : VALUE_TYPE) : side == 0 ? QUERY_TYPE : GRADIENT_TYPE; }

uvec4 load_row(bool keys, uint side, uint row, uint word, bool wanted) {
    if (!wanted || word * WORD >= (side == 0 ? DEPTH : VALUE_DEPTH)) return uvec4(0);
    if (keys) return side == 0 ? LOAD_WORD(KEY, head, row, word, DEPTH) : LOAD_WORD(VALUE, head, row, word, VALUE_DEPTH);
    if (side == 0) return LOAD_WORD(QUERY, query_head(row), row / SHARING, word, DEPTH);
    return LOAD_WORD(GRADIENT, query_head(row), row / SHARING, word, VALUE_DEPTH);
}

// What the gradients need to know of a query: its normalizer and its agreement.
vec2 load_notes(uint row) {
    float normalizer = load_float(AT(NORMALIZER, query_head(row), row / SHARING, 0), NORMALIZER_TYPE, 0);
    return vec2(normalizer, OF_SCORES ? load_float(AT(AGREEMENT, query_head(row), row / SHARING, 0), AGREEMENT_TYPE, 0) : 0.0);
}

// A query that sees no key gets a normalizer that leaves it no weight.
vec2 ready(vec2 notes) { return vec2(notes.x == -INFINITY ? INFINITY : notes.x * UNIT, notes.y); }

void load_own(uint side) {
    uint type = type_of(OWNS_KEYS, side), words = side == 0 ? OWN_WORDS_0 : OWN_WORDS_1, first = side * OWN_WORDS_0;
    uint level = LEAST_LEVEL;
    [[unroll]] for (uint i = 0; i < words; i++) {
        uvec2 at = own_place(side, i);
        uint row = own_index(at.x);
        bool idle = HAS(SPANS) && !OWNS_KEYS && is_empty(span_of(row / SHARING));  // It may hold anything.
        own[first + i] = load_row(OWNS_KEYS, side, row, at.y, !idle);
    }
    [[unroll]] for (uint i = 0; i < words; i++) level = max(level, word_level(own[first + i], type));
    own_shift[side] = is_shifted(type) ? shift_for(subgroup_level(level)) : 0;
    [[unroll]] for (uint i = 0; i < words; i++) own[first + i] = as_factors(own[first + i], type, own_shift[side]);
    settle_own(side);
}

// The side, row and word of this thread's load number i.
uvec3 staged_place(uint i) {
    uint side = i < LOADS_0 ? 0 : 1, words = words_of(side), thread = thread_index(), skipped = (i - side * LOADS_0) * THREADS;
    if (THREADS % words == 0) return uvec3(side, thread / words + skipped / words, thread % words);
    return uvec3(side, (thread + skipped) / words, (thread + skipped) % words);
}

// Starts loading a tile into registers. Rows that no own row sees are zeros.
void fetch(uint first) {
    uint64_t seen = 0;
    [[dont_unroll]] for (uint own = 0; gaps && own < OWN; own++) seen |= bits_within(first, span_of(own_index(own) / SHARING));
    if (!gaps) seen = bits_within(first, reach);
    uint slot = HAS(PAGE_TABLE) && seen != 0 ? slot_of(first, page_of(first)) : first;
    [[unroll]] for (uint i = 0; i < LOADS_0 + LOADS_1; i++) {
        uvec3 at = staged_place(i);
        staged[i] = load_row(!OWNS_KEYS, at.x, slot + at.y, at.z, at.y < TILE && (uint(seen >> at.y) & 1u) != 0);
    }
    if (OWNS_KEYS && thread_index() < TILE) staged_notes = load_notes(min(first + thread_index(), reach.y - 1));
}

// Moves the fetched tile to shared memory.
void publish() {
    [[unroll]] for (uint side = 0; side < 2; side++) {
        uint type = type_of(!OWNS_KEYS, side), level = 0;
        [[unroll]] for (uint i = 0; i < (side == 0 ? LOADS_0 : LOADS_1); i++) level = max(level, word_level(staged[side * LOADS_0 + i], type));
        if (is_shifted(type) && shift_for(level) < tile_shift[side]) atomicMax(tile_levels[side], level);
    }
    barrier();
    [[unroll]] for (uint side = 0; side < 2; side++) tile_shift[side] = is_shifted(type_of(!OWNS_KEYS, side)) ? shift_for(tile_levels[side]) : 0;
    [[unroll]] for (uint i = 0; i < LOADS_0 + LOADS_1; i++) {
        uvec3 at = staged_place(i);
        if (TILE * words_of(at.x) % THREADS == 0 || at.y < TILE)
            tiles[tile_word(at.x, at.y, at.z)] = as_factors(staged[i], type_of(!OWNS_KEYS, at.x), tile_shift[at.x]);
    }
    if (OWNS_KEYS && thread_index() < TILE) tile_notes[thread_index()] = ready(staged_notes);
    barrier();
}

// ---- From products to weights

const uint SCORES = HELD * ACROSS;
// A row's maximum is only raised once a score is this far above it, which soon stops happening.
const float SLACK = 2.75;

float highest[HELD];
vec2 own_notes[HELD];
uint gradient_level;
int sums_shift;
int64_t seed;

float weight_of(float score) { return exp2(UNIT == 1.0 ? score * LOG2E.x : score); }
vec2 notes_of(uint i) { return OWNS_KEYS ? tile_notes[tile_row(i / ACROSS, i % ACROSS)] : own_notes[i / ACROSS]; }

// The head, query and key of score i.
uvec3 coordinates(uint first, uint i) {
    uint own = own_index(own_row(i / ACROSS)), streamed = min(first + tile_row(i / ACROSS, i % ACROSS), reach.y - 1);
    uint row = OWNS_KEYS ? streamed : own;
    return uvec3(query_head(row), row / SHARING, OWNS_KEYS ? own : streamed);
}

#define KEPT_GAIN (DROPOUT < 1.0 ? 1.0 / (1.0 - DROPOUT) : 0.0)
bool is_kept(uint first, uint i) {
    if (!HAS(SEEDS)) return true;
    uvec3 at = coordinates(first, i);
    return keyed_uniform(seed, at.x, at.y, at.z) >= DROPOUT;
}

// Leaves the scores on side 0, and on side 1 what turns a weight into its score's gradient.
void score(uint first) {
    multiply(0);
    if (OF_SCORES) multiply(1);
    float scale = SCALE * two_to(-own_shift[0] - tile_shift[0]), gain = KEPT_GAIN * two_to(-own_shift[1] - tile_shift[1]);
    [[unroll]] for (uint i = 0; i < SCORES; i++) {
        if (OF_SCORES) scores[SCORES + i] = (is_kept(first, i) ? scores[SCORES + i] : 0.0) * gain - notes_of(i).y;
        if (SOFTCAP == 0.0) {
            scores[i] *= scale * UNIT;
        } else {
            float capped = hyperbolic_tangent(scores[i] * (scale / SOFTCAP));
            scores[i] = capped * (SOFTCAP * UNIT);
            if (OF_SCORES) scores[SCORES + i] *= 1.0 - capped * capped;
        }
    }
    if (first >= clear.x && first + TILE <= clear.y) return;
    [[unroll]] for (uint i = 0; i < SCORES; i++) {
        uvec3 at = coordinates(first, i);
        float bias = bias_of(at.x, at.y, at.z);
        uvec2 span = span_of(at.y);
        bool seen = within(at.z, span) && first + tile_row(i / ACROSS, i % ACROSS) < reach.y && bias != -INFINITY;
        scores[i] = !seen ? -INFINITY : UNIT == 1.0 ? scores[i] + bias : scores[i];
    }
}

void raise_maxima() {
    bool exceeds = false;
    [[unroll]] for (uint r = 0; r < HELD; r++) {
        best[r] = scores[r * ACROSS];
        [[unroll]] for (uint c = 1; c < ACROSS; c++) best[r] = max(best[r], scores[r * ACROSS + c]);
        exceeds = exceeds || best[r] > highest[r] + SLACK * UNIT;
    }
    if (!subgroupAny(exceeds)) return;
    share_best();
    [[unroll]] for (uint r = 0; r < HELD; r++) {
        float raised = max(highest[r], best[r]), shrink = weight_of(highest[r] - raised);
        highest[r] = raised, totals[r] *= shrink;
        scale_sums(r, shrink);
    }
}

// Replaces the scores by what the streamed rows are weighted with, times 2 to the power that it returns.
int weigh(uint first) {
    if (PASS == FORWARD) raise_maxima();
    float largest = 0.0;
    [[unroll]] for (uint i = 0; i < SCORES; i++) {
        float weight = weight_of(scores[i] - (PASS == FORWARD ? highest[i / ACROSS] : notes_of(i).x));
        if (PASS == FORWARD) totals[i / ACROSS] += weight;
        scores[i] = OF_SCORES ? weight * scores[SCORES + i] : is_kept(first, i) ? weight : 0.0;
        largest = max(largest, abs(scores[i]));
    }
    if (!(NARROW && OF_SCORES)) return 0;
    if (subgroupAny(level_of(largest) > gradient_level)) gradient_level = subgroup_level(max(level_of(largest), gradient_level));
    [[unroll]] for (uint i = 0; i < SCORES; i++) scores[i] *= two_to(shift_for(gradient_level));
    return shift_for(gradient_level);
}

void normalize_sums() {
    if (PASS == FORWARD) add_totals();
    float gain = (OF_SCORES ? SCALE : KEPT_GAIN) * two_to(-sums_shift);
    [[unroll]] for (uint r = 0; r < HELD; r++) {
        uint row = own_index(own_row(r));
        // A query with an empty span has gone unmasked through the clear range.
        bool blind = PASS == FORWARD && (totals[r] == 0.0 || is_empty(span_of(row / SHARING)));
        scale_sums(r, blind ? 0.0 : PASS == FORWARD ? gain / totals[r] : gain);
        if (PASS == FORWARD && HAS(NORMALIZER) && tile_row(r, 0) == 0 && first_own + own_row(r) < OWN_ROWS) {
            float normalizer = blind ? -INFINITY : highest[r] / UNIT + log(totals[r]);
            Word(AT(NORMALIZER, query_head(row), row / SHARING, 0)).value = floatBitsToUint(normalizer);
        }
    }
}

void main() {
    if (group_index() >= groups) return;
    // Under a causal mask the last queries and the first keys have the most to do, so they start first.
    uint blocks = (OWN_ROWS + OWN - 1) / OWN, place = OWNS_KEYS ? group_index() : groups - 1 - group_index();
    head = place % HEADS, first_own = place / HEADS % blocks * OWN, batch = place / HEADS / blocks;
    if (thread_index() < 2) tile_levels[thread_index()] = LEAST_LEVEL;
    if (HAS(SEEDS)) seed = int64_t(packUint2x32(Word2(AT(SEEDS, 0, 0, 0)).value));
    gradient_level = LEAST_LEVEL, sums_shift = 0;
    [[unroll]] for (uint side = 0; side < 2; side++) own_shift[side] = 0, tile_shift[side] = shift_for(LEAST_LEVEL);
    start();
    survey();
    uint first = reach.x / TILE * TILE;
    if (first < reach.y) fetch(first);
    load_own(0);
    if (OF_SCORES) load_own(1);
    [[unroll]] for (uint r = 0; r < HELD; r++) {
        highest[r] = LOWEST, totals[r] = 0.0;
        if (PASS == OF_QUERIES) own_notes[r] = ready(load_notes(own_index(own_row(r))));
    }

    [[dont_unroll]] for (; first < reach.y; first += TILE) {
        publish();
        if (first + TILE < reach.y) fetch(first + TILE);
        score(first);
        int shift = weigh(first) + tile_shift[SUMMED];
        if (shift < sums_shift) {  // After the first tile a shift only falls.
            [[unroll]] for (uint r = 0; r < HELD; r++) scale_sums(r, two_to(shift - sums_shift));
        }
        sums_shift = shift;
        accumulate();
    }
    barrier();
    normalize_sums();
    write_sums();
}
