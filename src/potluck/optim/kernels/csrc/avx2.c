/* update.h's primitives for AVX2. */
#ifdef __x86_64__
#include <immintrin.h>

#include "job.h"

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

#define LANES 8
#define TILE_FUNCTION potluck_tile_avx2
#include "vectors.h"

INLINE vf muladd(vf a, vf b, vf c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vf larger(vf a, vf b) { return _mm256_max_ps(a, b); }
INLINE vf smaller(vf a, vf b) { return _mm256_min_ps(a, b); }
INLINE vf larger_magnitude(vf positive, vf x) { return larger(positive, magnitude(x)); }
INLINE vf root(vf x) { return _mm256_sqrt_ps(x); }
INLINE vu larger_bits(vu a, vu b) { return (vu)_mm256_max_epu32((__m256i)a, (__m256i)b); }
INLINE int all_below(vf a, vf b) { return _mm256_movemask_ps((vf)(a < b)) == 0xFF; }
INLINE vu one_more_if_below(vf a, vf b, vu x) { return x - (vu)(a < b); }
INLINE vf if_below(vf a, vf b, vf x) { return (vf)((a < b) & (vi)x); }

INLINE float largest(vf x) {
    x = larger(x, _mm256_permute2f128_ps(x, x, 1));
    x = larger(x, _mm256_permute_ps(x, 0x4E));
    return larger(x, _mm256_permute_ps(x, 0xB1))[0];
}

INLINE float smallest(vf x) { return -largest(-x); }

INLINE vf inverse_root(vf x) {
    vf guess = _mm256_rsqrt_ps(x);
    return guess * muladd(x * guess, guess * -0.5f, splat(1.5f));
}

INLINE vf classic_level(vu code) {
    vf low = _mm256_permutevar8x32_ps(_mm256_loadu_ps(CLASSIC_LEVELS), (__m256i)code);
    vf high = _mm256_permutevar8x32_ps(_mm256_loadu_ps(CLASSIC_LEVELS + 8), (__m256i)code);
    return _mm256_blendv_ps(low, high, (vf)(code << 28));
}

INLINE vu load_bytes(const void *from) { return (vu)_mm256_cvtepu8_epi32(_mm_loadl_epi64(from)); }
INLINE vu load_shorts(const void *from) { return (vu)_mm256_cvtepu16_epi32(_mm_loadu_si128(from)); }
INLINE vf load_halves(const void *from) { return _mm256_cvtph_ps(_mm_loadu_si128(from)); }
INLINE void store_halves(void *to, vf x) { _mm_storeu_si128(to, _mm256_cvtps_ph(x, 0)); }

/* Moving bytes between the halves of a register is slow, so four vectors share one such move. */
#define STORED_TOGETHER 4

INLINE void store_bytes(void *to, const vu *x, int byte) {
    const vi places = {0, 1, 2, 3, 0, 1, 2, 3};
    __m256i joined = _mm256_setzero_si256();
    _Pragma("GCC unroll 4") for (int i = 0; i < STORED_TOGETHER; i++) {
        vi picks = (places != i) | (0x0C080400 + byte * 0x01010101); /* An index of -1 picks zero. */
        joined |= _mm256_shuffle_epi8((__m256i)x[i], (__m256i)picks);
    }
    _mm256_storeu_si256(to, _mm256_permutevar8x32_epi32(joined, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
}

INLINE void store_shorts(void *to, vu x) {
    _mm_storeu_si128(to, _mm_packus_epi32(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1)));
}

#include "update.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
