/* The kernels' primitives for AVX2. portable.c says what each does. */
#ifdef __x86_64__
#include <immintrin.h>

#include "job.h"

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

#define LANES 8
#define GROUP_LANES 8
#define TILE_VECTORS 2
#define SUMS_IN_16_BITS 1
#define SIGNED_WEIGHTS 0
#define WORK_FUNCTION potluck_work_avx2
#include "vectors.h"
#include "x86.h"

INLINE vf muladd(vf a, vf b, vf c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vb load_runs(const uint8_t *from, const int32_t *at) { return (vb)two_runs(from, at); }
INLINE vb look_up(vb table, vb index) { return (vb)_mm256_shuffle_epi8((__m256i)table, (__m256i)index); }
INLINE vf spread(gf x, vi index) { return _mm256_permutevar8x32_ps(x, (__m256i)index); }
INLINE vi widen_bytes(const int8_t *from) { return (vi)_mm256_cvtepi8_epi32(_mm_loadu_si64(from)); }
INLINE vi finish_sums(vi sums) { return (vi)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1)); }

INLINE vi add_products(vi sums, vb weights, vb x, int is_signed) {
    __m256i a = (__m256i)weights, b = (__m256i)x;
    if (is_signed) b = _mm256_sign_epi8(b, a), a = _mm256_abs_epi8(a);
    return (vi)_mm256_add_epi16((__m256i)sums, _mm256_maddubs_epi16(a, b));
}

#include "work.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
