/* The kernels' primitives for AVX-512 with VNNI. portable.c says what each does. */
#ifdef __x86_64__
#include <immintrin.h>

#include "job.h"

#ifdef __clang__
#pragma clang attribute push( \
    __attribute__((target("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni"))), \
    apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")
#endif

#define LANES 16
#define GROUP_LANES 8
#define TILE_VECTORS 2
#define SUMS_IN_16_BITS 0
#define SIGNED_WEIGHTS 0
#define WORK_FUNCTION potluck_work_avx512
#include "vectors.h"
#include "x86.h"

INLINE vf muladd(vf a, vf b, vf c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vb look_up(vb table, vb index) { return (vb)_mm512_shuffle_epi8((__m512i)table, (__m512i)index); }
INLINE vf spread(gf x, vi index) { return _mm512_permutexvar_ps((__m512i)index, _mm512_castps256_ps512(x)); }
INLINE vi widen_bytes(const int8_t *from) { return (vi)_mm512_cvtepi8_epi32(LOAD(__m128i, from)); }
INLINE vi finish_sums(vi sums) { return sums; }

INLINE vb load_runs(const uint8_t *from, const int32_t *at) {
    if (at[1] == at[0] + 16 && at[2] == at[0] + 32 && at[3] == at[0] + 48) return LOAD(vb, from + at[0]);
    if (at[2] == at[0] && at[3] == at[1]) return (vb)_mm512_broadcast_i64x4(two_runs(from, at));
    return (vb)_mm512_inserti64x4(_mm512_castsi256_si512(two_runs(from, at)), two_runs(from, at + 2), 1);
}

INLINE vi add_products(vi sums, vb weights, vb x, int is_signed) {
    (void)is_signed;
    return (vi)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)weights, (__m512i)x);
}

#include "work.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
