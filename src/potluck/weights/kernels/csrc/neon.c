/* The kernels' primitives for NEON with dot products, as in Armv8.2. portable.c says what each does. */
#ifdef __aarch64__
#include <arm_neon.h>

#include "job.h"

#define LANES 4
#define GROUP_LANES 4
#define TILE_VECTORS 2
#define SUMS_IN_16_BITS 0
#define SIGNED_WEIGHTS 1
#define WORK_FUNCTION potluck_work_neon
#include "vectors.h"

INLINE vf muladd(vf a, vf b, vf c) { return (vf)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b); }
INLINE gf group_muladd(gf a, gf b, gf c) { return muladd(a, b, c); }
INLINE vb load_runs(const uint8_t *from, const int32_t *at) { return LOAD(vb, from + at[0]); }
INLINE vb look_up(vb table, vb index) { return (vb)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)index); }
INLINE gi pick_bytes(const uint8_t *from, gi index) { return (gi)look_up(LOAD(vb, from), (vb)(index | ~255)); }
INLINE vf spread(gf x, vi index) { return splat(x[index[0]]); }
INLINE vi finish_sums(vi sums) { return sums; }

INLINE vi widen_bytes(const int8_t *from) {
    return (vi)vmovl_s16(vget_low_s16(vmovl_s8((int8x8_t)vdup_n_s32(LOAD(int32_t, from)))));
}

INLINE gf load_halves(const uint8_t *from, int stride) {
    typedef uint16_t halves __attribute__((vector_size(8)));
    return (gf)vcvt_f32_f16((float16x4_t)EACH_LANE(halves, LOAD(uint16_t, from + i * stride)));
}

/* In assembly, since compilers disagree on how one file may use an extension that the rest must not. */
INLINE vi add_products(vi sums, vb weights, vb x, int is_signed) {
    __asm__(".arch armv8.2-a+dotprod\n\tsdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(weights), "w"(x));
    return sums;
}

#include "work.h"
#endif
