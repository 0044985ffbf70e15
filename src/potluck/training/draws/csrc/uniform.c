/* `keyed_uniform` of ir/random.py, and dropout by it. The loops are written for the compiler to vectorise. */

#include <stdint.h>

enum { AXES = 5, TILE = 1 << 14 };

/* What a coordinate is multiplied by, from the last axis backwards. */
static const uint32_t STEPS[AXES] = {0x9E3779B1, 0x85EBCA77, 0xC2B2AE3D, 0x27D4EB2F, 0x165667B1};

/* The result is [keys, sizes...], and a row is a run along its last axis. Without `x` it gets the numbers. */
typedef struct {
    float *result;
    const uint64_t *keys;
    const float *x;
    int64_t rows, sizes[AXES];
    float chance, scale;
    int64_t next; /* the first row that no thread has taken */
} Job;

static inline float uniform(uint32_t word, uint32_t high) {
    word = (word ^ word >> 16) * 0x7FEB352D ^ high;
    word = (word ^ word >> 15) * 0x846CA68B;
    return (float)(int32_t)((word ^ word >> 16) >> 8) * 0x1p-24f;
}

static inline __attribute__((always_inline)) void fill_rows(const Job *job, int64_t first, int64_t stop) {
    int64_t width = job->sizes[AXES - 1], at[AXES], key = first;
    float chance = job->chance, scale = job->scale;
    for (int axis = AXES - 2; axis >= 0; key /= job->sizes[axis--]) at[axis] = key % job->sizes[axis];
    for (int64_t row = first; row < stop; row++) {
        uint32_t word = job->keys[key], high = job->keys[key] >> 32;
        for (int axis = 0; axis < AXES - 1; axis++) word += (uint32_t)at[axis] * STEPS[AXES - 1 - axis];
        float *restrict y = job->result + row * width;
        if (job->x) {
            const float *restrict x = job->x + row * width;
            for (int64_t i = 0; i < width; i++, word += STEPS[0])
                y[i] = x[i] * (uniform(word, high) >= chance ? scale : 0.0f);
        } else {
            for (int64_t i = 0; i < width; i++, word += STEPS[0]) y[i] = uniform(word, high);
        }
        int axis = AXES - 2;
        while (axis >= 0 && ++at[axis] == job->sizes[axis]) at[axis--] = 0;
        key += axis < 0;
    }
}

#ifdef __x86_64__
__attribute__((target("avx2"))) static void fill_rows_avx2(const Job *job, int64_t first, int64_t stop) {
    fill_rows(job, first, stop);
}
#endif

/* Any number of threads call this with one job, and take rows until none is left. */
void potluck_uniform(Job *job) {
    int64_t count = TILE / job->sizes[AXES - 1] + 1;
    for (int64_t first; (first = __atomic_fetch_add(&job->next, count, __ATOMIC_RELAXED)) < job->rows;) {
        int64_t stop = first + count < job->rows ? first + count : job->rows;
#ifdef __x86_64__
        if (__builtin_cpu_supports("avx2")) {
            fill_rows_avx2(job, first, stop);
            continue;
        }
#endif
        fill_rows(job, first, stop);
    }
}
