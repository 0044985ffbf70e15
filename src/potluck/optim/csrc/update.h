/* The update, written once over each instruction set's primitives. It follows reference.py.
 * `dtype` and `log` are constants wherever these functions are inlined. */

#define BLOCK 128
#define VECTORS (BLOCK / LANES)
#define GROUP 4     /* blocks in flight, so that one's reductions overlap another's arithmetic */
#define AHEAD 1024  /* elements between a prefetch and their use */
#define STRIDE 0x9E3779B1u
#define V_FLOOR 0x1p-93f
#define SCALE_FLOOR 0x1p-60f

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

/* A block between its update and its encoding. In the log format, m holds m / sqrt(v). */
typedef struct {
    vf m[VECTORS], v[VECTORS];
    vu noise[VECTORS];
    vf m_max, v_max, v_min;
} Moments;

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

/* AdamW on one vector, with m already decayed. Returns 1 / sqrt(v) if `log`. */
INLINE vf adamw(const Coefficients *c, char *param, const char *grad, vf *m, vf *v, vu noise, int dtype, int log) {
    vf raw = load_values(grad, dtype), g = if_below(magnitude(raw), splat(0x1p60f), raw);
    *m = muladd(c->gain1, g, *m);
    *v = larger(c->beta2 * *v + c->gain2 * g * g, splat(V_FLOOR));
    vf inverse = log ? inverse_root(*v) : splat(0);
    vf direction = *m / muladd(log ? *v * inverse : root(*v), c->unbias2, c->eps);
    vf p = muladd(c->minus_rate, direction, load_values(param, dtype) * c->decay);
    store_rounded(param, muladd(raw, splat(0), p), noise, dtype); /* NaN where the gradient is not finite */
    return inverse;
}

INLINE int32_t spacing_of(int32_t bounds) {
    int32_t spacing = ((bounds & -65536) - (int32_t)((uint32_t)bounds << 16)) / 15;
    return spacing > 1 ? spacing : 1;
}

INLINE void update_block(const Coefficients *c, char *param, const char *grad, const uint8_t *codes,
                         Scales scales, uint32_t seed, Moments *out, int dtype, int log) {
    vf m_unit = c->beta1 * (log ? scales.m * (1.0f / 7) : scales.m), v_unit = splat(scales.v * (1.0f / 16));
    vu top = (vu){0} + (uint32_t)(scales.bounds & -65536), spacing = (vu){0} + (uint32_t)spacing_of(scales.bounds);
    vf m_max = splat(SCALE_FLOOR), v_max = splat(0), v_min = splat(0x1p127f);
    vu counter = counters(seed);
    for (int i = 0; i < VECTORS; i++, counter += LANES * STRIDE) {
        int at = i * LANES * width(dtype);
        __builtin_prefetch(param + at + AHEAD * width(dtype), 1);
        __builtin_prefetch(grad + at + AHEAD * width(dtype));
        vu code = load_bytes(codes + i * LANES), noise = mix(counter);
        vf m, v;
        if (log) {
            v = (vf)(top - (code >> 4) * spacing);
            m = ((vf)((code & 15) | 0x4B000000) - (0x1p23f + 7)) * m_unit * root(v);
            out->noise[i] = noise;
        } else {
            v = (to_float((vi)(code >> 4)) + 1) * v_unit;
            m = classic_level(code) * m_unit;
        }
        vf inverse = adamw(c, param + at, grad + at, &m, &v, noise, dtype, log);
        out->m[i] = m = log ? m * inverse : m;
        out->v[i] = v;
        m_max = larger_magnitude(m_max, m);
        v_max = larger(v_max, v);
        v_min = smaller(v_min, v);
    }
    __builtin_prefetch(codes + AHEAD, 1);
    __builtin_prefetch(codes + AHEAD + 64, 1);
    out->m_max = m_max;
    out->v_max = v_max;
    if (log) out->v_min = v_min;
}

INLINE Scales find_scales(const Moments *in, int log) {
    Scales scales = {.m = largest(in->m_max), .v = largest(in->v_max)};
    if (log) {
        Scales least = {.v = smallest(in->v_min)};
        int32_t top = (scales.bounds + 65535) & -65536, limit = top - (30 << 23);
        scales.bounds = top | (least.bounds > limit ? least.bounds : limit) >> 16;
    }
    return scales;
}

/* A float from 128 to 144 has its whole part, less 128, in bits 16 to 19, and its fraction below.
 * So building one from 16 random bits, and adding to it, rounds stochastically. */
INLINE void encode_log(const Moments *in, Scales scales, uint8_t *codes) {
    vf m_rate = splat(7 / scales.m), v_rate = splat(1.0f / (float)spacing_of(scales.bounds));
    vi top = (vi){0} + (scales.bounds & -65536);
    for (int i = 0; i < VECTORS; i++) {
        vu noise = in->noise[i];
        vf m = muladd(in->m[i], m_rate, (vf)(noise >> 16 | 0x43070000));
        vf v = muladd(to_float(top - (vi)in->v[i]), v_rate, (vf)((noise & 0xFFFF) | 0x43000000));
        store_third_bytes(codes + i * LANES, ((vu)smaller(v, splat(143)) << 4 & 0xF00000) | (vu)m);
    }
}

/* The least of three lines passes k + 1/2 exactly where the nearest magnitude changes from k to k + 1. */
INLINE void encode_classic(const Moments *in, Scales scales, uint8_t *codes) {
    float rate = 1 / scales.m;
    vf steep = splat(rate / 0.01625f), middle = splat(rate / 0.09f), flat = splat(rate / 0.225f);
    vf v_rate = splat(16 / scales.v), last = splat(0.94375f * scales.m);
    for (int i = 0; i < VECTORS; i++) {
        vf size = magnitude(in->m[i]);
        vf rank = smaller(muladd(size, steep, splat(0.5f - 0.00275f / 0.01625f)),
                          muladd(size, middle, splat(2.5f - 0.055f / 0.09f)));
        rank = smaller(rank, smaller(muladd(size, flat, splat(4.5f - 0.325f / 0.225f)), splat(7)));
        rank = with_sign(rank, in->m[i]) + if_below(last, in->m[i], splat(1));
        /* Adding 2^23 leaves the nearest whole number in the low bits. */
        vf v = larger(muladd(in->v[i], v_rate, splat(0x1.8p23f - 1)), splat(0x1.8p23f));
        store_third_bytes(codes + i * LANES, (vu)muladd(v - 0x1.8p23f, splat(16), rank + (0x1p23f + 7)) << 16);
    }
}

INLINE void update_blocks(const Coefficients *c, char *param, const char *grad, uint8_t *codes, Scales *scales,
                          int64_t blocks, uint32_t seed, int dtype, int log) {
    Moments moments[GROUP];
    for (int64_t first = 0; first < blocks; first += GROUP) {
        int group = blocks - first < GROUP ? (int)(blocks - first) : GROUP;
        for (int i = 0; i < group; i++) {
            int64_t at = (first + i) * BLOCK;
            update_block(c, param + at * width(dtype), grad + at * width(dtype), codes + at, scales[first + i],
                         seed + (uint32_t)at * STRIDE, moments + i, dtype, log);
        }
        for (int i = 0; i < group; i++) scales[first + i] = find_scales(moments + i, log);
        for (int i = 0; i < group; i++) {
            if (log)
                encode_log(moments + i, scales[first + i], codes + (first + i) * BLOCK);
            else
                encode_classic(moments + i, scales[first + i], codes + (first + i) * BLOCK);
        }
    }
}

INLINE void update_fp32_state(const Coefficients *c, char *param, const char *grad, float *first, float *second,
                              int64_t count, uint32_t seed, int dtype) {
    vu counter = counters(seed);
    for (int64_t at = 0; at < count; at += LANES, counter += LANES * STRIDE) {
        vf m = c->beta1 * load_floats(first + at), v = load_floats(second + at);
        adamw(c, param + at * width(dtype), grad + at * width(dtype), &m, &v, mix(counter), dtype, 0);
        store_floats(first + at, m);
        store_floats(second + at, v);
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
