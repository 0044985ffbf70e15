/* The library's entry points, which pick an instruction set. */
#include "job.h"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

/* Those that this processor runs, the best last. */
const char *potluck_instruction_sets(void) {
#ifdef __x86_64__
    __builtin_cpu_init();
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return "portable";
    if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
        return "portable,AVX2,AVX-512 VNNI";
    return "portable,AVX2"; /* Every processor with AVX2 has F16C. */
#elif defined(__aarch64__) && defined(__APPLE__)
    return "portable,NEON";
#elif defined(__aarch64__) && defined(__linux__)
    return getauxval(AT_HWCAP) & HWCAP_ASIMDDP ? "portable,NEON" : "portable";
#else
    return "portable";
#endif
}

/* Any number of threads call this with one job, and take rows until none is left. */
void potluck_work(Job *job) {
    void (*work)(Job *) = potluck_work_portable;
#ifdef __x86_64__
    if (job->instructions == AVX2) work = potluck_work_avx2;
    if (job->instructions == AVX512_VNNI) work = potluck_work_avx512;
#elif defined(__aarch64__)
    if (job->instructions == NEON) work = potluck_work_neon;
#endif
    work(job);
}
