/* The update, written once over each instruction set's primitives. It follows reference.py.
 * `dtype`, `log` and `careful` are constants wherever these functions are inlined.
 *
 * A few blocks at a time go through three short loops (moments, parameters, codes) by way of the
 * first-level cache. In one long loop, the processor stalls on its chain of dependent operations. */

#define BLOCK 128
#define VECTORS (BLOCK / LANES)
#define GROUP (LANES == 16 ? 2 : 4) /* blocks in flight, so that one's reductions overlap another's arithmetic */
#define AHEAD 1024 /* elements between a prefetch and their use */
#define STRIDE 0x9E3779B1u
#define GRADIENT_LIMIT 0x1p60f
#define V_FLOOR 0x1p-93f
#define SCALE_FLOOR 0x1p-60f

/* In the classic format, the first loop leaves the divider idle, so narrow vectors take their roots there. */
#define EARLY_ROOTS (LANES < 16)

#ifndef STORED_TOGETHER
#define STORED_TOGETHER 1 /* vectors that store_bytes takes */
#endif

#define EACH_VECTOR(i) _Pragma("GCC unroll 16") for (int64_t i = 0; i < VECTORS; i++)

typedef struct {
    vf decay, minus_rate, beta1, gain1, beta2, gain2, unbias2, eps;
} Coefficients;

typedef struct {
    float m;
    union {
        float v;        /* classic */
        int32_t bounds; /* log: the high halves of top and bottom */
    };
} Scales;

/* A block on its way through the loops. In the log format, the second turns m into m / sqrt(v). */
typedef struct {
    vf m[VECTORS], v[VECTORS];
    vf root[EARLY_ROOTS ? VECTORS : 0];
    vf m_max, v_min;
    vu v_max; /* as bits, where a NaN is larger than any number */
} Moments;

typedef struct {
    vf m, v, root; /* m and v already decayed; in the log format, m is yet to be multiplied by root */
} Decoded;

INLINE int width(int dtype) { return dtype == FP32 ? 4 : 2; }

INLINE vu counters(uint32_t seed) {
    vu lanes = {0};
    for (int i = 0; i < LANES; i++) lanes[i] = i * STRIDE;
    return lanes + seed;
}

INLINE vu mix(vu counter) { return (counter ^ counter >> 16) * 0x7FEB352Du; }

INLINE vf load_values(const char *from, int dtype) {
    return dtype == FP32 ? load_floats(from) : dtype == BF16 ? (vf)(load_shorts(from) << 16) : load_halves(from);
}

/* A NaN here came from 16 bits or from the processor, so its low bits are clear and it survives. */
INLINE void store_rounded(char *to, vf p, vu noise, int dtype) {
    if (dtype == FP32) {
        store_floats(to, p);
    } else if (dtype == BF16) {
        store_shorts(to, ((vu)p + (noise & 0xFFFF)) >> 16);
    } else {
        vf lift = with_sign(if_below(magnitude(p), splat(0x1p-14f), splat(0x1p-14f)), p);
        store_halves(to, (vf)(((vu)(p + lift) + (noise & 0x1FFF)) & ~0x1FFFu) - lift);
    }
}

/* Asks for one line in every 64 bytes, as vector i of a block goes by. */
INLINE void prefetch(const void *block, int64_t i, int size) {
    if (i * LANES * size % 64 == 0) __builtin_prefetch((const char *)block + (i * LANES + AHEAD) * size);
}

INLINE void accumulate(const Coefficients *c, vf g, vf *m, vf *v, int careful) {
    if (careful) g = if_below(magnitude(g), splat(GRADIENT_LIMIT), g);
    *m = muladd(c->gain1, g, *m);
    *v = larger(splat(V_FLOOR), *v + c->gain2 * g * g); /* in this order, a NaN stays */
}

INLINE void descend(const Coefficients *c, char *param, const char *grad, vf direction, vu noise, int dtype,
                    int careful) {
    vf p = muladd(c->minus_rate, direction, load_values(param, dtype) * c->decay);
    if (careful) p = muladd(load_values(grad, dtype), splat(0), p); /* NaN where the gradient is not finite */
    store_rounded(param, p, noise, dtype);
}

INLINE int32_t spacing_of(int32_t bounds) {
    int32_t spacing = ((bounds & -65536) - (int32_t)((uint32_t)bounds << 16)) / 15;
    return spacing > 1 ? spacing : 1;
}

INLINE Decoded decode(const Coefficients *c, vu code, Scales scales, int log) {
    if (!log) {
        vf v = (to_float((vi)(code >> 4)) + 1) * (scales.v * (1.0f / 16));
        return (Decoded){classic_level(code) * (c->beta1 * scales.m), c->beta2 * v, splat(1)};
    }
    vf v = (vf)((uint32_t)(scales.bounds & -65536) - (code >> 4) * (uint32_t)spacing_of(scales.bounds));
    vf level = (vf)((code & 15) | 0x4B000000) - (0x1p23f + 7);
    return (Decoded){level * (c->beta1 * (scales.m * (1.0f / 7))), c->beta2 * v, root(v)};
}

INLINE void find_moments(const Coefficients *c, const char *grad, const uint8_t *codes, Scales scales, Moments *out,
                         int dtype, int log, int careful) {
#if LANES == 16 /* One vector holds what every code decodes to. */
    Decoded table = decode(c, (vu){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 17, scales, log);
#endif
    vf v_min = splat(0x1p127f);
    vu v_max = {0};
    EACH_VECTOR(i) {
        prefetch(grad, i, width(dtype));
        vu code = load_bytes(codes + i * LANES);
#if LANES == 16
        Decoded old = {look_up(table.m, code), look_up(table.v, code >> 4), look_up(table.root, code >> 4)};
#else
        Decoded old = decode(c, code, scales, log);
#endif
        vf m = log ? old.m * old.root : old.m, v = old.v;
        accumulate(c, load_values(grad + i * LANES * width(dtype), dtype), &m, &v, careful);
        out->m[i] = m;
        out->v[i] = v;
        if (EARLY_ROOTS && !log) out->root[i] = root(v);
        v_max = larger_bits(v_max, (vu)v);
        v_min = smaller(v_min, v);
    }
    out->v_max = v_max;
    if (log) out->v_min = v_min;
}

INLINE void move_parameters(const Coefficients *c, char *param, const char *grad, Moments *block, vu counter,
                            int dtype, int log, int careful) {
    vf m_max = splat(SCALE_FLOOR);
    EACH_VECTOR(i) {
        prefetch(param, i, width(dtype));
        vf m = block->m[i], v = block->v[i], divisor;
        if (log) {
            vf inverse = inverse_root(v);
            block->m[i] = m = m * inverse;
            divisor = muladd(inverse, c->eps, c->unbias2);
        } else {
            divisor = muladd(EARLY_ROOTS ? block->root[i] : v * inverse_root(v), c->unbias2, c->eps);
        }
        m_max = larger_magnitude(m_max, m);
        int64_t at = i * LANES * width(dtype);
        descend(c, param + at, grad + at, m / divisor, mix(counter), dtype, careful);
        counter += LANES * STRIDE;
    }
    block->m_max = m_max;
}

INLINE Scales find_scales(const Moments *in, int log) {
    Scales scales = {.m = largest(in->m_max), .v = largest((vf)in->v_max)};
    if (log) {
        Scales least = {.v = smallest(in->v_min)};
        int32_t top = (scales.bounds + 65535) & -65536, limit = top - (30 << 23);
        scales.bounds = top | (least.bounds > limit ? least.bounds : limit) >> 16;
    }
    return scales;
}

/* Stores the chosen byte of each word in vector i of a block, once enough vectors are `waiting`. */
INLINE void store_codes(uint8_t *codes, int64_t i, vu words, int byte, vu *waiting) {
    waiting[i % STORED_TOGETHER] = words;
    if ((i + 1) % STORED_TOGETHER == 0) store_bytes(codes + (i + 1 - STORED_TOGETHER) * LANES, waiting, byte);
}

/* A float from 128 to 144 has its whole part, less 128, in bits 16 to 19, and its fraction below.
 * So building one from 16 random bits, and adding to it, rounds stochastically. */
INLINE void encode_log(const Moments *in, Scales scales, vu counter, uint8_t *codes) {
    vf m_rate = splat(7 / scales.m), v_rate = splat(1.0f / (float)spacing_of(scales.bounds));
    vi top = (vi){0} + (scales.bounds & -65536);
    vu waiting[STORED_TOGETHER];
    EACH_VECTOR(i) {
        prefetch(codes, i, 1);
        vu noise = mix(counter);
        counter += LANES * STRIDE;
        vf m = muladd(in->m[i], m_rate, (vf)(noise >> 16 | 0x43070000));
        vf v = muladd(to_float(top - (vi)in->v[i]), v_rate, (vf)((noise & 0xFFFF) | 0x43000000));
        store_codes(codes, i, ((vu)smaller(v, splat(143)) << 4 & 0xF00000) | (vu)m, 2, waiting);
    }
}

/* The least of three lines passes k + 1/2 exactly where the nearest magnitude changes from k to k + 1.
 * Adding 1.5 * 2^23 leaves the nearest whole number in a float's low bits. */
INLINE void encode_classic(const Moments *in, Scales scales, uint8_t *codes) {
    float rate = 1 / scales.m;
    vf steep = splat(rate * (1 / 0.01625f)), middle = splat(rate * (1 / 0.09f)), flat = splat(rate * (1 / 0.225f));
    vf v_rate = splat(16 / scales.v), last = splat(0.94375f * scales.m);
    vu waiting[STORED_TOGETHER];
    EACH_VECTOR(i) {
        prefetch(codes, i, 1);
        vf size = magnitude(in->m[i]);
        vf rank = smaller(muladd(size, steep, splat(0.5f - 0.00275f / 0.01625f)),
                          muladd(size, middle, splat(2.5f - 0.055f / 0.09f)));
        rank = smaller(rank, smaller(muladd(size, flat, splat(4.5f - 0.325f / 0.225f)), splat(7)));
        vu m = one_more_if_below(last, in->m[i], (vu)(with_sign(rank, in->m[i]) + (0x1.8p23f + 7)));
        vf v = larger(muladd(in->v[i], v_rate, splat(0x1.8p23f - 1)), splat(0x1.8p23f));
        store_codes(codes, i, (vu)v << 4 | m, 0, waiting);
    }
}

/* Unless `careful`, changes nothing and returns 0 if a gradient may be huge or not finite. */
INLINE int update_group(const Coefficients *c, char *param, const char *grad, uint8_t *codes, Scales *scales,
                        int64_t blocks, uint32_t seed, int dtype, int log, int careful) {
    Moments moments[GROUP];
    int64_t bytes = BLOCK * width(dtype);
    vu v_max = {0};
    for (int64_t b = 0; b < blocks; b++) {
        find_moments(c, grad + b * bytes, codes + b * BLOCK, scales[b], moments + b, dtype, log, careful);
        v_max = larger_bits(v_max, moments[b].v_max);
    }
    if (!careful && !all_below((vf)v_max, c->gain2 * (GRADIENT_LIMIT * GRADIENT_LIMIT / 2))) return 0;
    for (int64_t b = 0; b < blocks; b++) {
        vu counter = counters(seed + (uint32_t)b * BLOCK * STRIDE);
        move_parameters(c, param + b * bytes, grad + b * bytes, moments + b, counter, dtype, log, careful);
    }
    for (int64_t b = 0; b < blocks; b++) scales[b] = find_scales(moments + b, log);
    for (int64_t b = 0; b < blocks; b++) {
        if (log)
            encode_log(moments + b, scales[b], counters(seed + (uint32_t)b * BLOCK * STRIDE), codes + b * BLOCK);
        else
            encode_classic(moments + b, scales[b], codes + b * BLOCK);
    }
    return 1;
}

INLINE void update_blocks(const Coefficients *c, char *param, const char *grad, uint8_t *codes, Scales *scales,
                          int64_t blocks, uint32_t seed, int dtype, int log) {
    for (; blocks > 0; blocks -= GROUP) {
        int64_t group = blocks < GROUP ? blocks : GROUP, count = group * BLOCK;
        if (!update_group(c, param, grad, codes, scales, group, seed, dtype, log, 0))
            update_group(c, param, grad, codes, scales, group, seed, dtype, log, 1);
        param += count * width(dtype), grad += count * width(dtype), codes += count, scales += group;
        seed += (uint32_t)count * STRIDE;
    }
}

INLINE void update_fp32_state(const Coefficients *c, char *param, const char *grad, float *first, float *second,
                              int64_t count, uint32_t seed, int dtype) {
    vu counter = counters(seed);
    for (int64_t i = 0; i < count; i += LANES, counter += LANES * STRIDE) {
        int64_t at = i * width(dtype);
        vf m = c->beta1 * load_floats(first + i), v = c->beta2 * load_floats(second + i);
        accumulate(c, load_values(grad + at, dtype), &m, &v, 1);
        descend(c, param + at, grad + at, m / muladd(root(v), c->unbias2, c->eps), mix(counter), dtype, 1);
        store_floats(first + i, m);
        store_floats(second + i, v);
    }
}

/* Updates whole blocks. */
static __attribute__((noinline)) void update_span(const Job *job, const Row *row, char *param, const char *grad,
                                                  void *first, void *second, int64_t count, int64_t start) {
    const Rule *rule = job->rules + row->rule;
    const Coefficients c = {
        splat((float)(1 - (double)rule->lr * rule->weight_decay)), splat(-rule->lr * rule->unbias1),
        splat(rule->beta1), splat(rule->gain1), splat(rule->beta2), splat(rule->gain2),
        splat(rule->unbias2), splat(rule->eps),
    };
    uint32_t seed = rule->key + (uint32_t)row->salt + (uint32_t)start * STRIDE;
#define SPECIALISE(DTYPE)                                                                 \
    if (job->dtype == DTYPE) {                                                            \
        if (row->is_fp32)                                                                 \
            update_fp32_state(&c, param, grad, first, second, count, seed, DTYPE);        \
        else if (job->log)                                                                \
            update_blocks(&c, param, grad, first, second, count / BLOCK, seed, DTYPE, 1); \
        else                                                                              \
            update_blocks(&c, param, grad, first, second, count / BLOCK, seed, DTYPE, 0); \
    }
    SPECIALISE(FP32)
    SPECIALISE(BF16)
    SPECIALISE(FP16)
}

/* Fills a block with `count` elements and repeats of the last, which move no extreme. */
static __attribute__((noinline)) void *padded(void *block, const char *from, int64_t count, int size) {
    memcpy(block, from, count * size);
    for (int64_t i = count; i < BLOCK; i++) memcpy((char *)block + i * size, from + (count - 1) * size, size);
    return block;
}

void TILE_FUNCTION(const Job *job, const Row *row, int64_t start, int64_t count) {
    int size = width((int)job->dtype), state_size = row->is_fp32 ? 4 : 1;
    int64_t whole = count / BLOCK * BLOCK, rest = count - whole;
    int64_t second_per_block = row->is_fp32 ? 4 * BLOCK : sizeof(Scales);
    char *param = (char *)(intptr_t)row->param + start * size, *grad = (char *)(intptr_t)row->grad + start * size;
    char *first = (char *)(intptr_t)row->first + start * state_size;
    char *second = (char *)(intptr_t)row->second + start / BLOCK * second_per_block;
    update_span(job, row, param, grad, first, second, whole, start);
    if (!rest) return;

    param += whole * size, grad += whole * size, first += whole * state_size;
    second += whole / BLOCK * second_per_block;
    float p[BLOCK], g[BLOCK], a[BLOCK], b[BLOCK];
    update_span(job, row, padded(p, param, rest, size), padded(g, grad, rest, size), padded(a, first, rest, state_size),
                row->is_fp32 ? padded(b, second, rest, 4) : second, BLOCK, start + whole);
    memcpy(param, p, rest * size);
    memcpy(first, a, rest * state_size);
    if (row->is_fp32) memcpy(second, b, rest * 4);
}
