/* update.h's primitives for AVX-512. */
#ifdef __x86_64__
#include <immintrin.h>

#include "job.h"

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,avx512dq,avx512bw"))), apply_to = function)
#else
#pragma GCC target("avx512f,avx512dq,avx512bw")
#endif

#define LANES 16
#define TILE_FUNCTION potluck_tile_avx512
#include "vectors.h"

INLINE vf muladd(vf a, vf b, vf c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vf larger(vf a, vf b) { return _mm512_max_ps(a, b); }
INLINE vf smaller(vf a, vf b) { return _mm512_min_ps(a, b); }
INLINE vf larger_magnitude(vf a, vf b) { return _mm512_range_ps(a, b, 11); }
INLINE float largest(vf x) { return _mm512_reduce_max_ps(x); }
INLINE float smallest(vf x) { return _mm512_reduce_min_ps(x); }
INLINE vf root(vf x) { return _mm512_sqrt_ps(x); }
INLINE vu larger_bits(vu a, vu b) { return (vu)_mm512_max_epu32((__m512i)a, (__m512i)b); }
INLINE int all_below(vf a, vf b) { return _mm512_cmp_ps_mask(a, b, _CMP_LT_OQ) == 0xFFFF; }
INLINE vf look_up(vf table, vu code) { return _mm512_permutexvar_ps((__m512i)code, table); }
INLINE vf if_below(vf a, vf b, vf x) { return _mm512_maskz_mov_ps(_mm512_cmp_ps_mask(a, b, _CMP_LT_OQ), x); }
INLINE vf classic_level(vu code) { return look_up(load_floats(CLASSIC_LEVELS), code); }

INLINE vu one_more_if_below(vf a, vf b, vu x) {
    return (vu)_mm512_mask_add_epi32((__m512i)x, _mm512_cmp_ps_mask(a, b, _CMP_LT_OQ), (__m512i)x, _mm512_set1_epi32(1));
}

INLINE vf inverse_root(vf x) {
    vf guess = _mm512_rsqrt14_ps(x);
    return guess * muladd(x * guess, guess * -0.5f, splat(1.5f));
}

INLINE vu load_bytes(const void *from) { return (vu)_mm512_cvtepu8_epi32(_mm_loadu_si128(from)); }
INLINE vu load_shorts(const void *from) { return (vu)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from)); }
INLINE vf load_halves(const void *from) { return _mm512_cvtph_ps(_mm256_loadu_si256(from)); }
INLINE void store_bytes(void *to, const vu *x, int byte) { _mm_storeu_si128(to, _mm512_cvtepi32_epi8((__m512i)(*x >> 8 * byte))); }
INLINE void store_shorts(void *to, vu x) { _mm256_storeu_si256(to, _mm512_cvtepi32_epi16((__m512i)x)); }
INLINE void store_halves(void *to, vf x) { _mm256_storeu_si256(to, _mm512_cvtps_ph(x, 0)); }

#include "update.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
