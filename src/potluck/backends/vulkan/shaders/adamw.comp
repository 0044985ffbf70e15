// AdamW with 4-bit moments, for many tensors at once. It follows optim/reference.py and optim/codecs.py,
// with the tricks of arithmetic that optim/csrc/update.h explains. A team of LANES threads takes a block.
#version 450
#extension GL_GOOGLE_include_directive : require
#extension GL_KHR_shader_subgroup_basic : require
#extension GL_KHR_shader_subgroup_shuffle : require
#include "memory.glsl"
#include "adamw.glsl"

layout(constant_id = 202) const uint SUBGROUP = 32;
layout(constant_id = 212) const bool LOG = true;
layout(constant_id = 213) const uint LANES = 16;

const uint BLOCK = 128, QUADS = BLOCK / 4 / LANES, LOG_RANGE = 30u << 23;
const uint RUN = TYPE == F32 ? 1 : 2;
const uint STRIDE = 0x9E3779B1u, MIXER = 0x7FEB352Du;
const float V_FLOOR = 1.0 / 9903520314283042199192993792.0, GRADIENT_LIMIT = 1152921504606846976.0;
const float SCALE_FLOOR = 1.0 / GRADIENT_LIMIT, TWO_23 = 8388608.0;

struct Rule {
    float lr, weight_decay, beta1, gain1, beta2, gain2, unbias1, unbias2, eps;
    uint key;
};
layout(buffer_reference, std430, buffer_reference_align = 8) readonly buffer Rules { vec2 clipping; Rule rules[]; };

#define FLOAT uintBitsToFloat
#define BITS floatBitsToUint

vec4 with_sign(vec4 positive, vec4 signed) { return FLOAT(BITS(positive) | (BITS(signed) & 0x80000000u)); }
float largest(vec4 x) { return max(max(x.x, x.y), max(x.z, x.w)); }
uint spacing_of(uint bounds) { return max(((bounds & 0xFFFF0000u) - (bounds << 16)) / 15u, 1u); }

uvec4 noise_at(uint seed, uint at) {
    uvec4 word = at * STRIDE + seed + uvec4(0, 1, 2, 3) * STRIDE;
    return (word ^ word >> 16) * MIXER;
}

// Where a thread's quad number i lies. A thread moves 16 bytes at once, which is two quads of a 16-bit type.
uint quad_at(uint first, uint i) { return first + i / RUN * RUN * LANES * 4 + i % RUN * 4; }

void load_quads(uint64_t base, uint first, out vec4 quads[QUADS]) {
    [[unroll]] for (uint i = 0; i < QUADS; i += RUN) {
        uvec4 bits = Word4(element(base, TYPE, int(quad_at(first, i)))).value;
        quads[i] = RUN == 1 ? FLOAT(bits) : decode_pairs(TYPE, bits.xy);
        if (RUN == 2) quads[i + RUN - 1] = decode_pairs(TYPE, bits.zw);
    }
}

uvec2 round_randomly(vec4 p, uvec4 noise) {
    if (TYPE == BF16) {  // Noise could carry a NaN over to zero.
        uvec4 bits = mix(BITS(p) + (noise & 0xFFFFu), uvec4(0x7FC00000u), isnan(p));
        return bits.xz >> 16 | bits.yw & 0xFFFF0000u;
    }
    vec4 lift = with_sign(mix(vec4(0), vec4(6.103515625e-5), lessThan(abs(p), vec4(6.103515625e-5))), p);
    precise vec4 rounded = FLOAT((BITS(p + lift) + (noise & 0x1FFFu)) & ~0x1FFFu) - lift;
    rounded = mix(p * INFINITY, rounded, lessThan(abs(p), vec4(65536.0)));
    rounded = mix(rounded * INFINITY, rounded, lessThan(abs(rounded), vec4(65536.0)));
    return uvec2(packHalf2x16(rounded.xy), packHalf2x16(rounded.zw));
}

void store_params(uint64_t base, uint first, uint seed, vec4 p[QUADS]) {
    [[unroll]] for (uint i = 0; i < QUADS; i += RUN) {
        uint at = quad_at(first, i);
        Word4(element(base, TYPE, int(at))).value = RUN == 1 ? BITS(p[i])
            : uvec4(round_randomly(p[i], noise_at(seed, at)), round_randomly(p[i + RUN - 1], noise_at(seed, at + 4)));
    }
}

// m comes in already decayed. Returns 1 / sqrt(v).
vec4 adamw(Rule rule, inout vec4 p, vec4 raw, inout vec4 m, inout vec4 v) {
    vec4 g = mix(vec4(0), raw, lessThan(abs(raw), vec4(GRADIENT_LIMIT)));
    precise vec4 exact = rule.beta2 * v + rule.gain2 * g * g;  // The bounds of v are equal to the bit everywhere.
    m = fma(g, vec4(rule.gain1), m);
    v = max(exact, V_FLOOR);
    vec4 inverse = inversesqrt(v);
    vec4 direction = m / fma(v * inverse, vec4(rule.unbias2), vec4(rule.eps));
    p = fma(direction, vec4(-rule.lr * rule.unbias1), p * fma(-rule.lr, rule.weight_decay, 1.0));
    p = mix(vec4(NAN), p, lessThan(abs(raw), vec4(INFINITY)));
    return inverse;
}

void decode_codes(uvec4 code, uvec2 scales, float beta1, out vec4 m, out vec4 v) {
    precise vec4 signed = FLOAT(code & 15u | 0x4B000000u) - (TWO_23 + 7.0);
    if (LOG) {
        v = FLOAT((scales.y & 0xFFFF0000u) - (code >> 4 & 15u) * spacing_of(scales.y));
        m = signed * (FLOAT(scales.x) * beta1 * (1.0 / 7.0)) * sqrt(v);
    } else {  // Magnitudes 0 to 3 lie on a cubic, and 4 to 7 on a line.
        vec4 rank = abs(signed), cubic = rank * ((rank * (-0.0035 / 6.0) + 0.0125) * rank - 0.0385 / 6.0);
        m = with_sign(min(max(cubic, rank * 0.225 - 0.6875), 1.0), signed) * (FLOAT(scales.x) * beta1);
        precise vec4 exact = (FLOAT(code & 0xF0u | 0x49000000u) - 524287.0) * (FLOAT(scales.y) * 0.0625);
        v = exact;
    }
}

// In the log format `m` is divided by sqrt(v). Only the lowest byte of each result means anything.
uvec4 encode_codes(vec4 m, vec4 v, uvec2 scales, uvec4 noise) {
    float rate = 1.0 / FLOAT(scales.x);
    if (LOG) {
        vec4 below = vec4(ivec4((scales.y & 0xFFFF0000u) - BITS(v)));
        vec4 m_code = fma(m, vec4(7.0 * rate), FLOAT(noise >> 16 | 0x43070000u));
        vec4 v_code = fma(below, vec4(1.0 / float(spacing_of(scales.y))), FLOAT(noise & 0xFFFFu | 0x43000000u));
        return (BITS(min(v_code, 143.0)) << 4 & 0xF00000u | BITS(m_code)) >> 16;
    }
    vec4 size = abs(m) * rate;
    vec4 rank = min(size * (1.0 / 0.01625) + (0.5 - 0.00275 / 0.01625), size * (1.0 / 0.09) + (2.5 - 0.055 / 0.09));
    rank = min(rank, min(size * (1.0 / 0.225) + (4.5 - 0.325 / 0.225), 7.0));
    precise vec4 m_code = mix(with_sign(rank, m), vec4(8), greaterThan(m, vec4(0.94375 * FLOAT(scales.x)))) + (TWO_23 + 7.0);
    vec4 v_code = max(fma(v, vec4(16.0 / FLOAT(scales.y)), vec4(1.5 * TWO_23 - 1.0)), 1.5 * TWO_23);
    return BITS(v_code) * 16u + BITS(m_code);
}

void main() {
    if (group_index() >= groups) return;
    Row row = own_row();
    uint thread = gl_SubgroupID * SUBGROUP + gl_SubgroupInvocationID;
    uint block = (group_index() - row.first_tile) * (TILE / BLOCK) + thread / LANES;
    // A team past the end repeats the last block without writing, so that shuffles find every thread there.
    uint last = (row.count - 1) / BLOCK;
    bool writes = block <= last;
    block = min(block, last);
    uint first = block * BLOCK + thread % LANES * RUN * 4;

    vec4 p[QUADS], g[QUADS], m[QUADS], v[QUADS];
    load_quads(row.param, first, p);
    load_quads(row.grad, first, g);
    Rule rule = Rules(address[RULES]).rules[row.rule];
    float factor = Floats(address[FACTOR]).floats[0];
    uint seed = rule.key + row.salt;

    if (row.is_fp32 != 0) {
        if (!writes) return;
        [[unroll]] for (uint i = 0; i < QUADS; i++) {
            uint at = quad_at(first, i);
            m[i] = rule.beta1 * load_float4(row.first, F32, int(at)), v[i] = load_float4(row.second, F32, int(at));
            adamw(rule, p[i], g[i] * factor, m[i], v[i]);
            Word4(element(row.first, F32, int(at))).value = BITS(m[i]);
            Word4(element(row.second, F32, int(at))).value = BITS(v[i]);
        }
        store_params(row.param, first, seed, p);
        return;
    }

    uint codes[QUADS];
    [[unroll]] for (uint i = 0; i < QUADS; i += RUN) {
        uvec2 bits = load_bits(row.first + quad_at(first, i), 4 * RUN);
        codes[i + RUN - 1] = bits.y, codes[i] = bits.x;
    }
    uvec2 scales = Word2(row.second + 8 * block).value;
    [[unroll]] for (uint i = 0; i < QUADS; i++) {
        decode_codes(uvec4(codes[i]) >> uvec4(0, 8, 16, 24), scales, rule.beta1, m[i], v[i]);
        vec4 inverse = adamw(rule, p[i], g[i] * factor, m[i], v[i]);
        if (LOG) m[i] *= inverse;
    }
    if (writes) store_params(row.param, first, seed, p);
    if ((group_index() - row.first_tile + 1) * TILE > row.count) {
        // What lies past the end takes values that move no extreme.
        float some = subgroupShuffle(v[0].x, gl_SubgroupInvocationID / LANES * LANES);
        [[unroll]] for (uint i = 0; i < QUADS; i++) {
            bvec4 inside = lessThan(quad_at(first, i) + uvec4(0, 1, 2, 3), uvec4(row.count));
            m[i] = mix(vec4(0), m[i], inside), v[i] = mix(vec4(some), v[i], inside);
        }
    }

    vec3 extremes = vec3(SCALE_FLOOR, 0.0, -INFINITY);  // Of |m|, v and -v.
    [[unroll]] for (uint i = 0; i < QUADS; i++) extremes = max(extremes, vec3(largest(abs(m[i])), largest(v[i]), largest(-v[i])));
    [[unroll]] for (uint distance = 1; distance < LANES; distance *= 2) extremes = max(extremes, subgroupShuffleXor(extremes, distance));
    if (!writes) return;
    scales = BITS(extremes.xy);
    if (LOG) {
        uint top = (scales.y + 0xFFFFu) & 0xFFFF0000u;
        scales.y = top | max(BITS(-extremes.z), top - LOG_RANGE) >> 16;
    }
    [[unroll]] for (uint i = 0; i < QUADS; i++) {
        uvec4 code = encode_codes(m[i], v[i], scales, noise_at(seed, quad_at(first, i))) & 0xFFu;
        codes[i] = code.x | code.y << 8 | code.z << 16 | code.w << 24;
        if (i % RUN == RUN - 1) store_bits(row.first + quad_at(first, i + 1 - RUN), 4 * RUN, uvec2(codes[i + 1 - RUN], codes[i]));
    }
    if (thread % LANES == 0) Word2(row.second + 8 * block).value = scales;
}
