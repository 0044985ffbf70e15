/* update.h's primitives for any processor. The compiler maps them to SSE2, NEON or plain code. */
#include "job.h"

#define LANES 4
#define TILE_FUNCTION potluck_tile_portable
#include "vectors.h"

#define EACH(i) for (int i = 0; i < LANES; i++)

INLINE vf choose(vi mask, vf yes, vf no) { return (vf)((mask & (vi)yes) | (~mask & (vi)no)); }
INLINE vf muladd(vf a, vf b, vf c) { return a * b + c; }
INLINE vf larger(vf a, vf b) { return choose(a > b, a, b); }
INLINE vf smaller(vf a, vf b) { return choose(a < b, a, b); }
INLINE vf larger_magnitude(vf positive, vf x) { return larger(positive, magnitude(x)); }
INLINE vu larger_bits(vu a, vu b) { return (vu)choose(a > b, (vf)a, (vf)b); }
INLINE int all_below(vf a, vf b) { return a[0] < b[0] && a[1] < b[1] && a[2] < b[2] && a[3] < b[3]; }
INLINE vu one_more_if_below(vf a, vf b, vu x) { return x - (vu)(a < b); }
INLINE vf if_below(vf a, vf b, vf x) { return (vf)((a < b) & (vi)x); }

INLINE float largest(vf x) {
    float best = x[0];
    EACH(i) best = x[i] > best ? x[i] : best;
    return best;
}

INLINE float smallest(vf x) { return -largest(-x); }

INLINE vf root(vf x) {
    EACH(i) x[i] = __builtin_sqrtf(x[i]);
    return x;
}

INLINE vf inverse_root(vf x) { return 1.0f / root(x); }

INLINE vf classic_level(vu code) {
    vf level = {0};
    EACH(i) level[i] = CLASSIC_LEVELS[code[i] & 15];
    return level;
}

INLINE vu load_bytes(const void *from) {
    const uint8_t *bytes = from;
    return (vu){bytes[0], bytes[1], bytes[2], bytes[3]};
}

INLINE vu load_shorts(const void *from) {
    uint16_t shorts[LANES];
    memcpy(shorts, from, sizeof shorts);
    return (vu){shorts[0], shorts[1], shorts[2], shorts[3]};
}

INLINE void store_bytes(void *to, const vu *x, int byte) { EACH(i)((uint8_t *)to)[i] = (uint8_t)((*x)[i] >> 8 * byte); }

INLINE void store_shorts(void *to, vu x) {
    uint16_t shorts[LANES];
    EACH(i) shorts[i] = (uint16_t)x[i];
    memcpy(to, shorts, sizeof shorts);
}

INLINE vf load_halves(const void *from) {
    vu half = load_shorts(from);
    vi rest = (vi)(half & 0x7FFF);
    vf x = choose(rest < 0x0400, to_float(rest) * 0x1p-24f, (vf)((rest << 13) + (112 << 23)));
    return with_sign(choose(rest < 0x7C00, x, (vf)(rest << 13 | 0x7F800000)), (vf)(half << 16));
}

/* x is exact in float16, or too large for it, or NaN. */
INLINE void store_halves(void *to, vf x) {
    vf size = magnitude(x);
    vi subnormal = (vi)(size + 0.5f) & 0x07FF, normal = ((vi)size - (112 << 23)) >> 13;
    vi beyond = 0x7C00 | ((size != size) & 0x0200);
    vf half = choose(size < 0x1p16f, choose(size < 0x1p-14f, (vf)subnormal, (vf)normal), (vf)beyond);
    store_shorts(to, (vu)half | ((vu)x >> 16 & 0x8000));
}

#include "update.h"
