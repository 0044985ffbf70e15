/* What cpu.py hands to the kernels, and how formats.h describes a format. */
#ifndef POTLUCK_JOB_H
#define POTLUCK_JOB_H

#include <stddef.h>
#include <stdint.h>
#include <string.h>

enum { PORTABLE, AVX2, AVX512_VNNI, NEON = 1 }; /* places in the list that dispatch.c gives */
enum { ROUND, ROUNDED_PRODUCT, EXACT_PRODUCT, DEQUANTIZE };
enum {
    CHUNK = 256,   /* elements that are unpacked at once: one large block, or eight small ones */
    TILE_ROWS = 4, /* rows of x that share each load of unpacked weights */
};

/* A chunk as bytes. With G groups, `factors` holds G scales and then G more numbers: for weights the groups'
 * offsets, and for activations the groups' sums. */
typedef struct {
    int8_t bytes[CHUNK];
    float factors[32];
} Chunk;

typedef struct {
    int64_t task, instructions, format;
    const uint8_t *blocks;
    int64_t stride, outputs, columns; /* of the weight; the stride is in bytes */
    float *y;                         /* [rows, outputs], or the dequantized [outputs, columns] */
    const float *x;                   /* [rows, columns] */
    int64_t rows;
    Chunk *rounded; /* x, as [chunks, rows up to a multiple of TILE_ROWS] */
    int64_t next;   /* the first row, of x or of the weight, that no thread has taken */
} Job;

/* Some bits of each number of a field.
 *
 * Codes have an entry for each run of 16 elements of a chunk. The run lies in the 16 bytes from `byte`, at
 * bit `shift` of each, or if `in_bits`, in the 16 bits from bit `shift` of those bytes.
 * Groups have an entry each, and their `byte` counts from `base`. */
typedef struct {
    int32_t width, in_bits, base, byte[16], shift[16];
} Piece;

typedef struct {
    int count, zero, is_signed;
    Piece pieces[2]; /* from the lowest bits */
} Field;

typedef struct {
    int size, nbytes, group, scale, power_of_two;
    int offset, offset_sign; /* the sign is 0 where there is no offset */
    int lowest, highest;     /* levels */
    int has_levels;
    int8_t levels[16];
    Field codes, group_scales, group_offsets;
} Format;

void potluck_work_portable(Job *job);
void potluck_work_neon(Job *job);
void potluck_work_avx2(Job *job);
void potluck_work_avx512(Job *job);

#define INLINE static inline __attribute__((always_inline))
#ifdef __clang__ /* Given a count, it would unroll before inlining has made the bounds constant. */
#define UNROLLED _Pragma("clang loop unroll(full)")
#else
#define UNROLLED _Pragma("GCC unroll 64")
#endif
#define ROLLED _Pragma("GCC unroll 1")

#endif
