// What the two shaders of `sample` share. A row of scores is cut into BLOCKS blocks of SPAN tokens.

#include "functions.glsl"
#include "random.glsl"

SIZE(uint, VOCABULARY, 210);
layout(constant_id = 211) const uint SPAN = 128;
layout(constant_id = 212) const uint TYPE = F32;
SIZE(uint, RUN, 213);  // Neighbours that one aligned load may take.

uint BLOCKS = (VOCABULARY + SPAN - 1) / SPAN;

// A block's winner is the token that would be drawn if the block were the whole row and nothing were filtered.
struct Summary {
    float peak;  // The highest score, which is +inf if one is NaN.
    uint first;  // The first token that has it.
    float score;  // The winner's.
    float noise;
};
layout(buffer_reference, std430, buffer_reference_align = 16) buffer Summaries { Summary blocks[]; };

uint row;

// 0 is the temperature, 1 top-k, 2 top-p and 3 min-p.
float setting(int which) { return load_float(address[OPERANDS + 1], F32, int(4 * row) + which); }

int64_t seed() { return int64_t(packUint2x32(Word2(address[OPERANDS + 2] + 8 * row).value)); }

float score_of(uint token) { return load_float(address[OPERANDS], TYPE, int(row * VOCABULARY + token)); }

// The scores of four tokens, with -inf for those beyond the vocabulary. With no branch, several loads overlap.
vec4 scores_from(uint token) {
    uvec4 tokens = token + uvec4(0, 1, 2, 3), safe = min(tokens, VOCABULARY - 1);
    vec4 scores = RUN >= 4 ? load_float4(address[OPERANDS], TYPE, int(row * VOCABULARY + min(token, VOCABULARY - 4)))
                           : vec4(score_of(safe.x), score_of(safe.y), score_of(safe.z), score_of(safe.w));
    return mix(vec4(-INFINITY), scores, equal(tokens, safe));
}

// What scores are multiplied by. It stays finite, or else the best score's 0 would become NaN.
float inverse_of(float temperature) { return min(1.0 / temperature, 1e38); }

float gumbel(int64_t key, uint token) {
    float u = max(keyed_uniform(key, 0u, 0u, token), 1.0 / 33554432.0);
    return -log(-logarithm(u, u - 1.0));
}

// A float as an integer of the same order, in which the two zeros are equal.
uint order_of(float value) {
    uint bits = floatBitsToUint(value);
    return bits >= 0x80000000u ? -bits : bits + 0x80000000u;
}

float value_of(uint order) { return uintBitsToFloat(order < 0x80000000u ? -order : order - 0x80000000u); }

// A value and its token as one number, which is higher for a higher value, and then for an earlier token.
uint64_t ranked(float value, uint token) { return packUint2x32(uvec2(~token, order_of(value))); }
uint token_in(uint64_t rank) { return ~uint(rank); }
float value_in(uint64_t rank) { return value_of(uint(rank >> 32)); }
