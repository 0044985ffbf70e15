/* The library's entry points: pick an instruction set, and share tiles among threads. */
#include "job.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

/* Those that this processor runs, the best last. */
const char *potluck_instruction_sets(void) {
#ifdef __x86_64__
    __builtin_cpu_init();
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return "portable";
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512bw"))
        return "portable,AVX2,AVX-512";
    return "portable,AVX2"; /* Every processor with AVX2 has F16C. */
#elif defined(__aarch64__)
    return "portable,NEON";
#else
    return "portable";
#endif
}

/* Any number of threads call this with one job, and take tiles until none is left. */
void potluck_adamw(Job *job) {
    void (*update)(const Job *, const Row *, int64_t, int64_t) = potluck_tile_portable;
#ifdef __x86_64__
    if (job->instructions == AVX2) update = potluck_tile_avx2;
    if (job->instructions == AVX512) update = potluck_tile_avx512;
    /* Flush subnormal results: the squares of tiny gradients would cost a hundred cycles each. */
    unsigned control = _mm_getcsr();
    _mm_setcsr(control | _MM_FLUSH_ZERO_ON);
#elif defined(__aarch64__)
    if (job->instructions == NEON) update = potluck_tile_neon;
#endif
    for (int64_t tile; (tile = __atomic_fetch_add(&job->next, 1, __ATOMIC_RELAXED)) < job->tiles;) {
        const Row *row = job->rows + job->owners[tile];
        int64_t start = (tile - row->first_tile) * job->tile_size, left = row->count - start;
        update(job, row, start, left < job->tile_size ? left : job->tile_size);
    }
#ifdef __x86_64__
    _mm_setcsr(control);
#endif
}
