// Functions that GLSL lacks, leaves undefined at the edges, or computes too roughly to match torch.

// Mesa 22 gets a signed comparison of a widened integer with a constant wrong.
bool less(int64_t a, int64_t b) { return (uint64_t(a) ^ 1ul << 63) < (uint64_t(b) ^ 1ul << 63); }

// It also turns a comparison of float(a) with 0 into such a comparison, unless a step lies between.
float to_float(int64_t a) {
    precise float x = float(a) + 0.0;
    return x;
}

// Quotients, roots, logarithms and powers are often floored or cast, so a result that a float can hold must
// come out exactly, and the hardware's may be a few units off. So they are computed in pairs: a vec2 stands
// for the sum of a float and of what rounding took from it.
const vec2 LN2 = vec2(0.693147182464599609375, -1.904654323148236e-9);
const vec2 LOG2E = vec2(1.44269502162933349609375, 1.92596298909109e-8);
const vec2 LOG10E = vec2(0.4342944920063018798828125, -1.010305011872603e-8);

vec2 pair_sum(vec2 a, vec2 b) {
    precise float high = a.x + b.x, taken = high - a.x;
    precise float low = (a.x - (high - taken)) + (b.x - taken) + (a.y + b.y);
    return vec2(high, low);
}

// Halves of 12 bits multiply exactly. This avoids fma, which a driver may round twice.
vec2 pair_product(vec2 a, vec2 b) {
    precise vec2 both = vec2(a.x, b.x), top = uintBitsToFloat(floatBitsToUint(both) & 0xFFFFF000u), rest = both - top;
    precise float high = a.x * b.x;
    precise float low = top.x * top.y - high + top.x * rest.y + rest.x * top.y + rest.x * rest.y + (a.x * b.y + a.y * b.x);
    return vec2(high, low);
}

// c - a * b, where those are nearly equal. It is 0 for numbers so small that their halves would underflow.
float shortfall(float a, float b, float c) {
    vec2 product = pair_product(vec2(a, 0), vec2(b, 0));
    precise float rest = c - product.x - product.y;
    return min(min(abs(a), abs(b)), abs(c)) > 1e-25 ? rest : 0.0;
}

float divide(float a, float b) {
    precise float q = a / b, better = q + shortfall(q, b, a) / b;
    return abs(better) < INFINITY && q != 0.0 ? better : q;
}

float square_root(float x) {
    precise float root = sqrt(x), better = root + shortfall(root, root, x) / (2.0 * root);
    return abs(better) < INFINITY ? better : root;
}

float exact_fmod(float a, float b) {
    if (!(abs(a) < INFINITY) || !(abs(b) > 0.0)) return NAN;
    if (abs(a) < abs(b)) return a;
    int high, low;
    uint64_t rest = uint(frexp(abs(a), high) * 16777216.0), divisor = uint(frexp(abs(b), low) * 16777216.0);
    for (int shift = high - low; shift >= 0; shift -= 32) rest = (rest << min(shift, 32)) % max(divisor, 1ul);
    return sign(a) * ldexp(float(uint(rest)) * (1.0 / 16777216.0), low);
}

float exponential(float x) { return x < -87.4 ? 0.0 : x <= 88.73 ? exp(x) : x * INFINITY; }

float exponential_minus_one(float x) {
    float series = x + x * x * (1.0 / 2 + x * (1.0 / 6 + x * (1.0 / 24 + x * (1.0 / 120 + x * (1.0 / 720 + x / 5040)))));
    return abs(x) < 0.35 ? series : exponential(x) - 1.0;
}

// log(x), given also d = x - 1. Near 1 the hardware bounds only the absolute error.
float logarithm(float x, float d) {
    float s = d / (2.0 + d), z = s * s;
    if (abs(d) < 0.25) return 2.0 * s * (1.0 + z * (1.0 / 3 + z * (1.0 / 5 + z * (1.0 / 7))));
    return x == 0.0 ? -INFINITY : x == INFINITY ? x : x > 0.0 ? log(x) : NAN;
}

// For a positive, finite x = m * 2^e: log(m) = 2 * (s + s^3 / 3 + s^5 / 5 + ...), with s = (m - 1) / (m + 1).
vec2 pair_logarithm(float x) {
    int e = (floatBitsToInt(x) - 0x3F3504F3) >> 23;  // Puts m between sqrt(1 / 2) and sqrt(2).
    precise float m = intBitsToFloat(floatBitsToInt(x) - (e << 23)), inverse = 1.0 / (m + 1.0), s = (m - 1.0) * inverse;
    vec2 back = pair_product(vec2(s, 0), pair_sum(vec2(m, 0), vec2(1, 0)));
    precise float z = s * s, rest = (m - 1.0 - back.x - back.y) * inverse;
    float tail = rest * (1.0 + z) + s * z * (1.0 / 3 + z * (1.0 / 5 + z * (1.0 / 7 + z * (1.0 / 9 + z / 11))));
    return pair_sum(pair_product(vec2(e, 0), LN2), pair_sum(vec2(2.0 * s, 0), vec2(2.0 * tail, 0)));
}

bool is_positive_and_normal(float x) { return floatBitsToUint(x) - 0x00800000u < 0x7F000000u; }

float scaled_logarithm(float x, vec2 scale) {
    vec2 y = pair_product(pair_logarithm(x), scale);
    precise float rounded = y.x + y.y;
    return is_positive_and_normal(x) ? rounded : logarithm(x, x - 1.0) * scale.x;
}

// exp(y) = 2^n * exp(r), with a small r.
float pair_exponential(vec2 y) {
    float n = roundEven(y.x * LOG2E.x);
    vec2 r = pair_sum(y, pair_product(vec2(-n, 0), LN2));
    r = pair_sum(vec2(r.x, 0), vec2(r.y, 0));
    vec2 square = pair_product(r, r);
    float x = r.x, tail = x * square.x * (1.0 / 6 + x * (1.0 / 24 + x * (1.0 / 120 + x * (1.0 / 720 + x * (1.0 / 5040 + x / 40320)))));
    vec2 sum = pair_sum(pair_sum(vec2(1, tail), r), 0.5 * square);
    ivec2 shifts = ivec2(int(n), int(n) + 1) >> 1;  // In two steps, since 2^128 is no float.
    precise float scaled = (sum.x + sum.y) * intBitsToFloat(shifts.x + 127 << 23) * intBitsToFloat(shifts.y + 127 << 23);
    return scaled;
}

float power(float a, float b) {
    if (b == 0.0 || a == 1.0 || (a == -1.0 && abs(b) == INFINITY)) return 1.0;
    float rough = b * logarithm(abs(a), abs(a) - 1.0);
    bool ordinary = is_positive_and_normal(abs(a)) && abs(rough) < 100.0;
    float size = ordinary ? pair_exponential(pair_product(pair_logarithm(abs(a)), vec2(b, 0))) : exponential(rough);
    bool odd = fract(b * 0.5) == 0.5;
    if (a < 0.0 && b != floor(b) && a != -INFINITY) return NAN;
    return odd && floatBitsToInt(a) < 0 ? -size : size;
}

// sin(x + quarters * pi / 2). Rotary embeddings reach angles of many thousands, so the angle is reduced
// exactly: its mantissa times a 64-bit window on the digits of 1 / (2 pi) is the fraction of a turn.
float sine(float x, uint quarters) {
    uint bits = floatBitsToUint(x);
    uint start = max(bits >> 23 & 0xFFu, 126u) - 86u, shift = start & 63u;
    uint64_t first = start < 64 ? 0ul : start < 128 ? 0x28BE60DB9391054Aul : 0x7F09D5F47D4D3770ul;
    uint64_t second = start < 64 ? 0x28BE60DB9391054Aul : start < 128 ? 0x7F09D5F47D4D3770ul : 0x36D8A5664F10E410ul;
    uint64_t turn = uint64_t(bits & 0x7FFFFFu | 0x800000u) * (first << shift | second >> 1 >> (63u - shift));
    if (x < 0.0) turn = -turn;
    float r = x;
    if (abs(x) > 0.75) {
        quarters += uint((turn + (1ul << 61)) >> 62);
        r = (float(int(turn >> 30)) + float(uint(turn << 2)) * (1.0 / 4294967296.0)) * (1.5707963267948966 / 4294967296.0);
    }
    float z = r * r;
    float odd = r + r * z * (-1.0 / 6 + z * (1.0 / 120 + z * (-1.0 / 5040 + z / 362880)));
    float even = 1.0 + z * (-1.0 / 2 + z * (1.0 / 24 + z * (-1.0 / 720 + z / 40320)));
    float y = (quarters & 1u) == 0 ? odd : even;
    return !(abs(x) < INFINITY) ? NAN : (quarters & 2u) == 0 ? y : -y;
}

float hyperbolic_tangent(float x) {
    float e = exponential_minus_one(-2.0 * abs(x)), y = -e / (2.0 + e);
    return x < 0.0 ? -y : y;
}

// The Taylor series near 0, and elsewhere formula 7.1.26 of Abramowitz and Stegun.
float error_function(float x) {
    float z = x * x, t = 1.0 / (1.0 + 0.3275911 * abs(x));
    float series = 1.1283791671 * x * (1.0 + z * (-1.0 / 3 + z * (1.0 / 10 + z * (-1.0 / 42 + z * (1.0 / 216 - z / 1320)))));
    float tail = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))));
    float y = 1.0 - tail * exponential(-z);
    return abs(x) < 0.5 ? series : x < 0.0 ? -y : y;
}
