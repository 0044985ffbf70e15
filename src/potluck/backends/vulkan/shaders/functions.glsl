// Functions that GLSL lacks, leaves undefined at the edges, or computes too roughly to match torch.

// Mesa 22 gets a signed comparison of a widened integer with a constant wrong.
bool less(int64_t a, int64_t b) { return (uint64_t(a) ^ 1ul << 63) < (uint64_t(b) ^ 1ul << 63); }

// The hardware's quotient may be 2.5 units off, which would make floor(6 / 3) wrong.
float divide(float a, float b) {
    precise float q = a / b, better = q + fma(-q, b, a) / b;
    return abs(better) < INFINITY && q != 0.0 ? better : q;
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

float power(float a, float b) {
    if (b == 0.0 || a == 1.0 || (a == -1.0 && abs(b) == INFINITY)) return 1.0;
    float size = exponential(b * logarithm(abs(a), abs(a) - 1.0));
    if (!(a < 0.0)) return size;
    return b != floor(b) && a != -INFINITY ? NAN : fract(b * 0.5) == 0.5 ? -size : size;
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

float uniform_random(int64_t index, int64_t key) {
    uint h = uint(index) * 0x9E3779B1u + uint(key);
    h = (h ^ h >> 16) * 0x7FEB352Du;
    h ^= uint(key >> 32);
    h = (h ^ h >> 15) * 0x846CA68Bu;
    return float((h ^ h >> 16) >> 8) * (1.0 / 16777216.0);
}
