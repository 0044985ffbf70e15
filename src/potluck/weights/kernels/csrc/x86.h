/* The primitives that AVX2 and AVX-512 share. */
INLINE __m128i load_run(const uint8_t *from) { return _mm_loadu_si128((const __m128i *)from); }

INLINE __m256i two_runs(const uint8_t *from, const int32_t *at) {
    if (at[1] == at[0] + 16) return LOAD(__m256i, from + at[0]);
    if (at[1] == at[0]) return _mm256_broadcastsi128_si256(load_run(from + at[0]));
    return _mm256_set_m128i(load_run(from + at[1]), load_run(from + at[0]));
}

INLINE gi pick_bytes(const uint8_t *from, gi index) {
    return (gi)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_run(from)), (__m256i)(index | ~255));
}

INLINE gf load_halves(const uint8_t *from, int stride) {
    typedef int16_t halves __attribute__((vector_size(16)));
    if (!stride) return _mm256_cvtph_ps(_mm_set1_epi16(LOAD(int16_t, from)));
    return _mm256_cvtph_ps((__m128i)EACH_LANE(halves, LOAD(int16_t, from + i * stride)));
}

INLINE gf group_muladd(gf a, gf b, gf c) { return _mm256_fmadd_ps(a, b, c); }
