/* One pass each for what codecs.py and rules.py do in many, on float32 vectors. The results are theirs, to
 * the bit, so this must be built without contraction. The loops are written for the compiler to vectorise. */

#include <stdint.h>
#include <string.h>

enum { BLOCK = 64, HALF = BLOCK / 2 };

static inline uint32_t bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float float_of(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* Write one block's codes, move its copy by them, and return its bf16 scale. */
static inline uint16_t publish_block(
    const float *restrict value, float *restrict copy, uint8_t *restrict codes, int bits
) {
    float gap[BLOCK];
    int32_t levels[BLOCK], largest = 0;
    for (int k = 0; k < BLOCK; k++) {
        gap[k] = value[k] - copy[k];
        int32_t size = bits_of(gap[k]) & 0x7fffffff; /* As integers, so that a NaN is the largest. */
        largest = size > largest ? size : largest;
    }
    if (largest >= 0x7f800000) return 0x7fc0;
    float scale = float_of(largest) * (float)((1 + 0x1p-8) / ((1 << (bits - 1)) - 1));
    uint32_t wide = bits_of(scale < 0x1p-126f ? 0x1p-126f : scale);
    uint16_t stored = (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
    scale = float_of((uint32_t)stored << 16);
    for (int k = 0; k < BLOCK; k++) {
        float level = (gap[k] / scale + 0x1.8p23f) - 0x1.8p23f; /* Rounds to the nearest, and ties to even. */
        copy[k] += level * scale;
        levels[k] = (int32_t)level;
    }
    if (bits == 4)
        for (int k = 0; k < HALF; k++) codes[k] = levels[k] + 16 * levels[k + HALF] + 8 * 17;
    else
        for (int k = 0; k < BLOCK; k++) codes[k] = levels[k];
    return stored;
}

/* Each function works on elements `start` to `stop` of a vector of `length`, where `start` begins a block.
 * `copy` is padded to whole blocks, and `value` is not. */

void potluck_publish(
    const float *value, float *copy, uint8_t *payload, int64_t length, int bits, int64_t start, int64_t stop
) {
    uint16_t *scales = (uint16_t *)payload;
    uint8_t *codes = payload + 2 * ((length + BLOCK - 1) / BLOCK);
    for (int64_t at = start; at < stop; at += BLOCK) {
        float padded[BLOCK];
        const float *source = value + at;
        if (length - at < BLOCK) {
            memcpy(padded, copy + at, sizeof padded);
            source = memcpy(padded, source, (length - at) * sizeof(float));
        }
        scales[at / BLOCK] = publish_block(source, copy + at, codes + at * bits / 8, bits);
    }
}

void potluck_apply(
    float *restrict copy, const uint8_t *restrict payload, int64_t length, int bits, int64_t start, int64_t stop
) {
    const uint16_t *scales = (const uint16_t *)payload;
    for (int64_t at = start; at < stop; at += BLOCK) {
        const uint8_t *codes = payload + 2 * ((length + BLOCK - 1) / BLOCK) + at * bits / 8;
        float scale = float_of((uint32_t)scales[at / BLOCK] << 16), *block = copy + at;
        if (bits == 4) {
            for (int k = 0; k < HALF; k++) block[k] += (float)((codes[k] & 15) - 8) * scale;
            for (int k = 0; k < HALF; k++) block[k + HALF] += (float)((codes[k] >> 4) - 8) * scale;
        } else {
            for (int k = 0; k < BLOCK; k++) block[k] += (float)(int8_t)codes[k] * scale;
        }
    }
}

void potluck_pull(
    float *restrict target, const float *mine, const float *theirs, float weight, int64_t start, int64_t stop
) {
    for (int64_t at = start; at < stop; at++) target[at] += (theirs[at] - mine[at]) * weight;
}
