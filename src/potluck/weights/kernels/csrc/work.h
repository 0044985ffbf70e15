/* The tasks, for whichever instruction set includes this file. */
#include "formats.h"
#include "unpack.h"

#include "tiles.h"

enum {
    FEW_ROWS = 3,    /* up to which unpacking for each row costs less than transposing */
    BAND = 256,      /* rows of x that meet one unpacked panel */
    PIECE = 1 << 17, /* weights that a thread takes at a time, at least */
};

typedef struct {
    const Format *format;
    void (*unpack)(const uint8_t *, Chunk *);
    void (*decode)(const uint8_t *, float *);
    float (*dot)(const uint8_t *, int64_t, const uint8_t *, const Chunk *, int64_t);
    void (*add_tiles)(Panel, const Chunk *, int64_t, Outputs *);
} Kernels;

#define SPECIALISE(F) \
    static void unpack_##F(const uint8_t *chunk, Chunk *to) { unpack(&F, chunk, to); } \
    static void decode_##F(const uint8_t *chunk, float *to) { decode(&F, chunk, to); } \
    static float dot_##F(const uint8_t *row, int64_t whole, const uint8_t *rest, const Chunk *x, \
                         int64_t step) { \
        return dot(&F, row, whole, rest, x, step); \
    } \
    static void add_tiles_##F(Panel panel, const Chunk *x, int64_t rows, Outputs *y) { \
        add_tiles(&F, panel, x, rows, y); \
    }
#define ENTRY(F) {&F, unpack_##F, decode_##F, dot_##F, add_tiles_##F},
EACH_FORMAT(SPECIALISE)
static const Kernels KERNELS[] = {EACH_FORMAT(ENTRY)};

/* A thread's view of the weight. A row of small blocks may end within a chunk, which is then read from a
 * copy that zeros fill up. */
typedef struct {
    const uint8_t *blocks;
    int64_t stride, chunk_bytes, whole, chunks, rest_bytes;
    uint8_t rest[2 * CHUNK];
} Reader;

INLINE const uint8_t *chunk_at(Reader *reader, int64_t row, int64_t chunk) {
    const uint8_t *from = reader->blocks + row * reader->stride + chunk * reader->chunk_bytes;
    return chunk < reader->whole ? from : memcpy(reader->rest, from, reader->rest_bytes);
}

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t round_up(int64_t x, int64_t multiple) { return (x + multiple - 1) / multiple * multiple; }

/* 32 elements to 8 bits. Returns their scale, which is not finite if one of them is not. */
INLINE float round_32(const float *restrict x, int8_t *restrict to) {
    int32_t top = 0; /* Magnitudes' bits are in the magnitudes' order, with NaN last. */
    ROLLED for (int i = 0; i < 32; i++) {
        int32_t magnitude = LOAD(int32_t, x + i) & INT32_MAX;
        top = magnitude > top ? magnitude : top;
    }
    float largest = LOAD(float, &top), inverse = largest > 0x1p-120f ? 127 / largest : 0;
    ROLLED for (int i = 0; i < 32; i++) {
        float shifted = x[i] * inverse + 0x1.8p23f; /* The nearest integer is now in the low bits. */
        to[i] = (int8_t)LOAD(int32_t, &shifted);
    }
    return largest * (1.0f / 127);
}

static void round_row(const Job *job, const Reader *reader, int group, int64_t row) {
    for (int64_t chunk = 0; chunk < reader->chunks; chunk++) {
        Chunk *to = job->rounded + chunk * round_up(job->rows, TILE_ROWS) + row;
        int64_t count = row < job->rows ? least(CHUNK, job->columns - chunk * CHUNK) : 0;
        if (count < CHUNK) memset(to, 0, sizeof *to);
        for (int start = 0; start < count; start += 32) {
            float scale = round_32(job->x + row * job->columns + chunk * CHUNK + start, to->bytes + start);
            int halves[2] = {0};
            for (int half = 0; half < 2; half++)
                ROLLED for (int i = 0; i < 16; i++) halves[half] += to->bytes[start + 16 * half + i];
            if (group == 32) {
                to->factors[start / 32] = scale;
                to->factors[8 + start / 32] = scale * (halves[0] + halves[1]);
            } else for (int half = 0; half < 2; half++) {
                to->factors[start / 16 + half] = scale;
                to->factors[16 + start / 16 + half] = scale * halves[half];
            }
        }
    }
}

static void rounded_dots(const Job *job, const Kernels *kernels, Reader *reader, int64_t output) {
    int64_t step = round_up(job->rows, TILE_ROWS), whole = reader->whole;
    const uint8_t *rest = reader->rest_bytes ? chunk_at(reader, output, whole) : NULL;
    const uint8_t *from = job->blocks + output * job->stride;
    for (int64_t row = 0; row < job->rows; row++)
        job->y[row * job->outputs + output] = kernels->dot(from, whole, rest, job->rounded + row, step);
}

static void rounded_panel(const Job *job, const Kernels *kernels, Reader *reader, int64_t first) {
    int64_t outputs = least(PANEL, job->outputs - first), padded = round_up(job->rows, TILE_ROWS);
    const uint8_t *next_panel = job->blocks + (first + PANEL) * job->stride;
    Chunk unpacked[PANEL] __attribute__((aligned(64)));
    Panel panel;
    Outputs y[BAND];
    memset(unpacked + outputs, 0, (PANEL - outputs) * sizeof *unpacked);
    for (int64_t top = 0; top < padded; top += BAND) {
        int64_t rows = least(BAND, padded - top);
        memset(y, 0, rows * sizeof *y);
        for (int64_t chunk = 0; chunk < reader->chunks; chunk++) {
            for (int64_t i = 0; i < outputs; i++) {
                /* The next panel is fetched in the order in which it lies, a share at each turn. */
                prefetch(next_panel + (chunk * PANEL + i) * reader->chunk_bytes, reader->chunk_bytes);
                kernels->unpack(chunk_at(reader, first + i, chunk), unpacked + i);
            }
            transpose(unpacked, FACTORS + 2 * CHUNK / kernels->format->group, panel);
            kernels->add_tiles(panel, job->rounded + chunk * padded + top, rows, y);
        }
        for (int64_t row = top; row < least(top + BAND, job->rows); row++)
            memcpy(job->y + row * job->outputs + first, y[row - top], outputs * sizeof(float));
    }
}

static void exact_dots(const Job *job, const Kernels *kernels, Reader *reader, int64_t output) {
    enum { ROWS = 16 };
    float weights[CHUNK] __attribute__((aligned(64)));
    for (int64_t top = 0; top < job->rows; top += ROWS) {
        int64_t rows = least(ROWS, job->rows - top);
        vf sums[ROWS];
        for (int64_t chunk = 0; chunk < reader->chunks; chunk++) {
            const uint8_t *from = chunk_at(reader, output, chunk);
            prefetch(from + AHEAD, reader->chunk_bytes);
            kernels->decode(from, weights);
            int64_t count = least(CHUNK, job->columns - chunk * CHUNK);
            for (int64_t row = 0; row < rows; row++) {
                const float *x = job->x + (top + row) * job->columns + chunk * CHUNK;
                vf parts[2] = {0};
                for (int64_t start = 0; start < count; start += 32)
                    UNROLLED for (int i = 0; i < 32; i += LANES) {
                        vf *part = parts + i / LANES % 2;
                        *part = muladd(LOAD(vf, weights + start + i), LOAD(vf, x + start + i), *part);
                    }
                sums[row] = chunk ? sums[row] + (parts[0] + parts[1]) : parts[0] + parts[1];
            }
        }
        for (int64_t row = 0; row < rows; row++)
            job->y[(top + row) * job->outputs + output] = total(sums[row], (gf){0});
    }
}

static void dequantize_row(const Job *job, const Kernels *kernels, Reader *reader, int64_t row) {
    float *to = job->y + row * job->columns, rest[CHUNK];
    for (int64_t chunk = 0; chunk < reader->chunks; chunk++)
        kernels->decode(chunk_at(reader, row, chunk), chunk < reader->whole ? to + chunk * CHUNK : rest);
    memcpy(to + reader->whole * CHUNK, rest, job->columns % CHUNK * sizeof(float));
}

void WORK_FUNCTION(Job *shared) {
    Job job;
    memcpy(&job, shared, offsetof(Job, next)); /* Other threads write to the line that holds `next`. */
    const Kernels *kernels = KERNELS + job.format;
    const Format *f = kernels->format;
    Reader reader = {
        .blocks = job.blocks,
        .stride = job.stride,
        .chunk_bytes = chunk_bytes(f),
        .whole = job.columns / CHUNK,
        .chunks = round_up(job.columns, CHUNK) / CHUNK,
        .rest_bytes = job.columns % CHUNK / f->size * f->nbytes,
    };
    int64_t count = job.task == ROUND ? round_up(job.rows, TILE_ROWS) : job.outputs;
    int64_t piece = job.task == ROUND ? TILE_ROWS : round_up(PIECE / job.columns + 1, PANEL);
    for (int64_t first; (first = __atomic_fetch_add(&shared->next, piece, __ATOMIC_RELAXED)) < count;)
        for (int64_t i = first; i < least(first + piece, count); i++) {
            if (job.task == ROUND) round_row(&job, &reader, f->group, i);
            else if (job.task == DEQUANTIZE) dequantize_row(&job, kernels, &reader, i);
            else if (job.task == EXACT_PRODUCT) exact_dots(&job, kernels, &reader, i);
            else if (job.rows <= FEW_ROWS) rounded_dots(&job, kernels, &reader, i);
            else if (i % PANEL == 0) rounded_panel(&job, kernels, &reader, i);
        }
}
