/* The library's entry points, which pick an instruction set. */
#include "job.h"

int potluck_best_instructions(void) {
#ifdef __x86_64__
    __builtin_cpu_init();
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return PORTABLE;
    if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
        return AVX512_VNNI;
    return AVX2; /* Every processor with AVX2 has F16C. */
#else
    return PORTABLE;
#endif
}

/* Any number of threads call this with one job, and take rows until none is left. */
void potluck_work(Job *job) {
    void (*work)(Job *) = potluck_work_portable;
#ifdef __x86_64__
    if (job->instructions == AVX2) work = potluck_work_avx2;
    if (job->instructions == AVX512_VNNI) work = potluck_work_avx512;
#endif
    work(job);
}
