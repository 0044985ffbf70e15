/* What cpu.py hands to the kernel. Row and Rule mirror work.py. */
#ifndef POTLUCK_JOB_H
#define POTLUCK_JOB_H

#include <stdint.h>

enum { FP32, BF16, FP16 };
enum { PORTABLE, AVX2, AVX512, NEON = 1 }; /* places in the list that dispatch.c gives */

typedef struct {
    int64_t param, grad, first, second, count, first_tile, salt, rule, is_fp32;
} Row;

typedef struct {
    float lr, weight_decay, beta1, gain1, beta2, gain2, unbias1, unbias2, eps;
    uint32_t key;
} Rule;

typedef struct {
    const Row *rows;
    const int32_t *owners; /* the row of each tile */
    const Rule *rules;
    int64_t tiles, tile_size, dtype, log, instructions;
    int64_t next; /* the first tile that no thread has taken */
} Job;

/* Each updates elements [start, start + count) of a row. */
void potluck_tile_portable(const Job *job, const Row *row, int64_t start, int64_t count);
void potluck_tile_neon(const Job *job, const Row *row, int64_t start, int64_t count);
void potluck_tile_avx2(const Job *job, const Row *row, int64_t start, int64_t count);
void potluck_tile_avx512(const Job *job, const Row *row, int64_t start, int64_t count);

#define INLINE static inline __attribute__((always_inline))

#endif
