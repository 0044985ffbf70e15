/* update.h's primitives for NEON, which every 64-bit Arm processor has. */
#ifdef __aarch64__
#include <arm_neon.h>

#include "job.h"

#define LANES 4
#define TILE_FUNCTION potluck_tile_neon
#include "vectors.h"

#define F(x) ((float32x4_t)(x))
#define U(x) ((uint32x4_t)(x))

INLINE vf muladd(vf a, vf b, vf c) { return (vf)vfmaq_f32(F(c), F(a), F(b)); }
INLINE vf larger(vf a, vf b) { return (vf)vmaxq_f32(F(a), F(b)); }
INLINE vf smaller(vf a, vf b) { return (vf)vminq_f32(F(a), F(b)); }
INLINE vf larger_magnitude(vf positive, vf x) { return larger(positive, magnitude(x)); }
INLINE float largest(vf x) { return vmaxvq_f32(F(x)); }
INLINE float smallest(vf x) { return vminvq_f32(F(x)); }
INLINE vf root(vf x) { return (vf)vsqrtq_f32(F(x)); }
INLINE vu larger_bits(vu a, vu b) { return (vu)vmaxq_u32(U(a), U(b)); }
INLINE int all_below(vf a, vf b) { return vminvq_u32(U(a < b)) != 0; }
INLINE vu one_more_if_below(vf a, vf b, vu x) { return x - (vu)(a < b); }
INLINE vf if_below(vf a, vf b, vf x) { return (vf)((a < b) & (vi)x); }

/* The estimate has 8 bits, and each of Newton's steps doubles them. */
INLINE vf inverse_root(vf x) {
    float32x4_t guess = vrsqrteq_f32(F(x));
    guess *= vrsqrtsq_f32(F(x) * guess, guess);
    return (vf)(guess * vrsqrtsq_f32(F(x) * guess, guess));
}

INLINE vf classic_level(vu code) {
    vu bytes = (code & 15) * 0x04040404 + 0x03020100;
    return (vf)vqtbl4q_u8(vld1q_u8_x4((const uint8_t *)CLASSIC_LEVELS), (uint8x16_t)bytes);
}

/* A table gives 0 for an index past its end. */
INLINE vu load_bytes(const void *from) {
    uint32_t four;
    memcpy(&four, from, sizeof four);
    return (vu)vqtbl1q_u8((uint8x16_t)vdupq_n_u32(four), (uint8x16_t)((vu){0, 1, 2, 3} | 0xFFFFFF00));
}

INLINE void store_bytes(void *to, const vu *x, int byte) {
    vu picked = (vu)vqtbl1q_u8((uint8x16_t)*x, (uint8x16_t)vdupq_n_u32(0x0C080400 + byte * 0x01010101));
    uint32_t four = picked[0];
    memcpy(to, &four, sizeof four);
}

INLINE vu load_shorts(const void *from) { return (vu)vmovl_u16(vld1_u16(from)); }
INLINE void store_shorts(void *to, vu x) { vst1_u16(to, vmovn_u32(U(x))); }
INLINE vf load_halves(const void *from) { return (vf)vcvt_f32_f16((float16x4_t)vld1_u16(from)); }
INLINE void store_halves(void *to, vf x) { vst1_u16(to, (uint16x4_t)vcvt_f16_f32(F(x))); }

#include "update.h"
#endif
