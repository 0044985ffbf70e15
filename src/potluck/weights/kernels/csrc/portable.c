/* The kernels' primitives for any little-endian processor. */
#include "job.h"

#ifdef __aarch64__
#include <arm_neon.h>
#endif

#define LANES 4
#define GROUP_LANES 4
#define TILE_VECTORS 2    /* vectors of outputs that share each load of x */
#define SUMS_IN_16_BITS 1 /* whether `add_products` overflows at 2^15 */
#define SIGNED_WEIGHTS 0  /* whether it takes every weight as signed */
#define WORK_FUNCTION potluck_work_portable
#include "vectors.h"

typedef int16_t vs __attribute__((vector_size(WIDTH)));
typedef uint16_t vus __attribute__((vector_size(WIDTH)));

INLINE vf muladd(vf a, vf b, vf c) { return a * b + c; }
INLINE gf group_muladd(gf a, gf b, gf c) { return a * b + c; }

/* The runs of 16 bytes that start at these places, side by side. */
INLINE vb load_runs(const uint8_t *from, const int32_t *at) { return LOAD(vb, from + at[0]); }

/* Each index, which is below 16, picks within its own run. */
INLINE vb look_up(vb table, vb index) {
#ifdef __aarch64__
    return (vb)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)index);
#else
    return EACH_LANE(vb, table[index[i]]);
#endif
}

INLINE gi pick_bytes(const uint8_t *from, gi index) { return EACH_LANE(gi, from[index[i]]); }
INLINE vf spread(gf x, vi index) { return splat(x[index[0]]); } /* A vector lies within one group. */
INLINE vi widen_bytes(const int8_t *from) { return EACH_LANE(vi, from[i]); }

INLINE gf load_halves(const uint8_t *from, int stride) {
    vu half = EACH_LANE(vu, LOAD(uint16_t, from + i * stride)), rest = half & 0x7FFF;
    vu small = (vu)(rest < 0x400), special = (vu)(rest >= 0x7C00);
    vu normal = ((rest << 13) + (112 << 23)) | (special & 0x7F800000);
    return (gf)((small & (vu)(to_float((vi)rest) * 0x1p-24f)) | (~small & normal) | (half & 0x8000) << 16);
}

/* Adds the products of each word's four bytes to its sum, which only `finish_sums` can read. The bytes of x
 * are signed, and the weights' are below 128 unless `is_signed`. */
INLINE vi add_products(vi sums, vb weights, vb x, int is_signed) {
    vs even = is_signed ? (vs)((vus)weights << 8) >> 8 : (vs)weights & 255;
    return (vi)((vs)sums + even * ((vs)((vus)x << 8) >> 8) + ((vs)weights >> 8) * ((vs)x >> 8));
}

INLINE vi finish_sums(vi sums) { return ((vi)((vu)sums << 16) >> 16) + (sums >> 16); }

#include "work.h"
