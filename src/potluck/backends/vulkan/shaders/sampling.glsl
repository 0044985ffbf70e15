// What the two shaders of `sample` share. A row of scores is cut into BLOCKS blocks of SPAN tokens.

#include "functions.glsl"
#include "random.glsl"

// Floats are added or compared, and integers are added or give the higher as unsigned numbers.
Number combine(uint op, Number a, Number b) {
    if (op == OP_ADD) return Number(a.f + b.f, a.n + b.n);
    return Number(op == OP_MAX ? max(a.f, b.f) : min(a.f, b.f), int64_t(max(uint64_t(a.n), uint64_t(b.n))));
}

#include "team.glsl"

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

// The scores of four tokens, with -inf for those beyond the vocabulary.
vec4 scores_from(uint token) {
    if (token >= VOCABULARY) return vec4(-INFINITY);
    int at = int(row * VOCABULARY + token);
    if (RUN >= 4) return load_float4(address[OPERANDS], TYPE, at);
    vec4 scores = gather_float4(address[OPERANDS], TYPE, at, 1, VOCABULARY - token);
    return mix(vec4(-INFINITY), scores, lessThan(token + uvec4(0, 1, 2, 3), uvec4(VOCABULARY)));
}

// The device may divide by multiplying with an inverse, which is infinite for a tiny temperature.
float scaled(float score, float best, float temperature) { return score == best ? 0.0 : (score - best) / temperature; }

float gumbel(int64_t key, uint token) {
    float u = max(keyed_uniform(key, 0u, 0u, token), 1.0 / 33554432.0);
    return -log(-logarithm(u, u - 1.0));
}

// A value and its token as one number, which is higher for a higher value, and then for an earlier token.
uint64_t ranked(float value, uint token) {
    uint size = floatBitsToUint(value) & 0x7FFFFFFFu;
    return packUint2x32(uvec2(~token, value < 0.0 ? 0x80000000u - size : 0x80000000u + size));
}

uint token_in(uint64_t rank) { return ~uint(rank); }

float value_in(uint64_t rank) {
    uint order = uint(rank >> 32);
    return uintBitsToFloat(order < 0x80000000u ? -order : order - 0x80000000u);
}
