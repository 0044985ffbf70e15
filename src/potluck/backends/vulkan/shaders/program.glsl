// Element-wise fusion with no compiler at run time.
//
// A program is a list of steps (see program.py). Each kind of step, load and store is a function here, and
// linking.py fills the empty functions at the end with calls to them. Types and places are constants, so
// the driver folds the calls into straight code. Every kernel ends in `finish`, so any can have an epilogue.

#include "functions.glsl"
#include "random.glsl"

SIZE(uint, WIDTH, 203);  // Neighbours that one call computes: 4 where sizes and addresses allow it, or 1.

Number reduced[2];  // Set by a kernel that reduces.

// The steps that also combine the elements of a reduction.
Number combine(uint op, Number a, Number b) {
    if (op == OP_ADD) return Number(a.f + b.f, a.n + b.n);
    if (op == OP_MUL) return Number(a.f * b.f, a.n * b.n);
    if (op == OP_MAX) return Number(a.f > b.f || isnan(a.f) ? a.f : b.f, max(a.n, b.n));
    return Number(a.f < b.f || isnan(a.f) ? a.f : b.f, min(a.n, b.n));
}

// An address has no bounds, so a bad index is reported and then replaced.
int64_t checked(int64_t index, uint size) {
    bool inside = uint64_t(index) < size;
    if (!inside) Word(address[FAULT]).value = FAULT_INDEX;
    return inside ? index : 0l;
}

int64_t quotient(int64_t a, int64_t b) {
    if (b == 0) Word(address[FAULT]).value = FAULT_DIVISION;
    return b == -1 ? -a : a / (b == 0 ? 1l : b);
}

// Parameters are `const` so that they are passed by value. An offset wraps round when it is negative.
Number read_one(const uint slot, const uint type, const uint offset) {
    if (type == POSITION) return Number(0, int(uint(address[slot]) + offset));
    return decode(type, load_bits(element(address[slot], type, int(offset)), size_of(type)));
}

uvec4 read_four(const uint slot, const uint type, const uint offset) {
    return load_bits4(element(address[slot], type, int(offset)), size_of(type));
}

Number take_read(const uvec4 bits, const uint type, const uint lane) { return decode(type, uvec2(bits[lane], 0)); }
Number take_given(const vec4 given, const uint lane) { return Number(given[lane], 0); }

void write_one(const uint type, const uint offset, const Number x) {
    store_bits(element(address[OUTPUT], type, int(offset)), size_of(type), encode(type, x));
}

// A kernel may define this, to store wide results later than they are made.
#ifndef STORE_FOUR
#define STORE_FOUR store_bits4
#endif

void write_four(const uint type, const uint offset, const Number x, const Number y, const Number z, const Number w) {
    uvec4 bits = uvec4(encode(type, x).x, encode(type, y).x, encode(type, z).x, encode(type, w).x);
    STORE_FOUR(element(address[OUTPUT], type, int(offset)), size_of(type), bits);
}

void write_at(const uint type, const uint offset, const Number x, const Number target) {
    write_one(type, offset + uint(target.n), x);
}

void add_at(const uint type, const uint offset, const Number x, const Number target) {
    Word sum = Word(element(address[OUTPUT], F32, int(offset + uint(target.n))));
    uint seen = sum.value, expected;
    do {
        expected = seen;
        seen = atomicCompSwap(sum.value, expected, floatBitsToUint(uintBitsToFloat(expected) + x.f));
    } while (seen != expected);
}

// `word` is the step's immediate, and `whole` is 1 where the arguments are integers.
#define STEP(name, result) \
    Number step_##name(const Number a, const Number b, const Number c, const uint word, const uint whole) { return result; }
#define REAL(name, result) STEP(name, Number(result, 0))
#define INTEGER(name, result) STEP(name, Number(0, int64_t(result)))

STEP(REDUCED, reduced[word])
STEP(CONSTANT, Number(uintBitsToFloat(word), int(word)))
STEP(FETCH, read_one(word & 7u, word >> 3, uint(a.n)))
STEP(ADD, combine(OP_ADD, a, b))
STEP(MUL, combine(OP_MUL, a, b))
STEP(MAX, combine(OP_MAX, a, b))
STEP(MIN, combine(OP_MIN, a, b))
STEP(SUB, Number(a.f - b.f, a.n - b.n))
STEP(ABS, Number(abs(a.f), abs(a.n)))
STEP(NEG, Number(-a.f, -a.n))
STEP(WHERE, Number(a.n != 0 ? b.f : c.f, a.n != 0 ? b.n : c.n))
STEP(CONVERT, Number(to_float(a.n), int64_t(a.f)))
STEP(NARROW, Number(word == F16 ? round_half(a.f) : round_bfloat(a.f), narrow_integer(word, int(a.n))))
INTEGER(HIGH, packUint2x32(uvec2(uint(a.n), word)))
INTEGER(EQ, whole != 0 ? a.n == b.n : a.f == b.f)
INTEGER(NE, whole != 0 ? a.n != b.n : a.f != b.f)
INTEGER(LT, whole != 0 ? less(a.n, b.n) : a.f < b.f)
INTEGER(LE, whole != 0 ? !less(b.n, a.n) : a.f <= b.f)
INTEGER(AND, a.n & b.n)
INTEGER(OR, a.n | b.n)
INTEGER(XOR, a.n ^ b.n)
INTEGER(QUOTIENT, quotient(a.n, b.n))
INTEGER(CHECK, checked(a.n, word))
INTEGER(WRAP, checked(less(a.n, 0l) ? a.n + word : a.n, word))
INTEGER(ORDER, isnan(a.f) ? 0x7FFFFFFF : floatBitsToInt(abs(a.f)) * (a.f < 0.0 ? -1 : 1))
REAL(DIV, divide(a.f, b.f))
REAL(QUICK_INVERSE, 1.0 / a.f)
REAL(FMOD, exact_fmod(a.f, b.f))
REAL(POW, power(a.f, b.f))
REAL(EXP, exponential(a.f))
REAL(EXPM1, exponential_minus_one(a.f))
REAL(QUICK_LOG, logarithm(a.f, a.f - 1.0))
REAL(LOG, scaled_logarithm(a.f, vec2(1, 0)))
REAL(LOG2, scaled_logarithm(a.f, LOG2E))
REAL(LOG10, scaled_logarithm(a.f, LOG10E))
REAL(LOG1P, logarithm(a.f + 1.0, a.f))
REAL(SQRT, square_root(a.f))
REAL(RSQRT, inversesqrt(a.f))
REAL(SIN, sine(a.f, 0))
REAL(COS, sine(a.f, 1))
REAL(TANH, hyperbolic_tangent(a.f))
REAL(ERF, error_function(a.f))
REAL(FLOOR, floor(a.f))
REAL(CEIL, ceil(a.f))
REAL(TRUNC, trunc(a.f))
REAL(ROUND, roundEven(a.f))
REAL(UNIFORM, hashed_uniform(a.n, uint(b.n)))

// These run the program on 1 or 4 of a kernel's results, and write them. `index` counts in row-major order.
void finish_narrow(const uint index, const vec4 given) {}
void finish_wide(const uint index, const vec4 given) {}

void finish(uint index) {
    if (WIDTH == 4) finish_wide(index, vec4(0));
    else finish_narrow(index, vec4(0));
}

// The same for four neighbours, of which the first `valid` exist. With a `width` of 4, all or none do.
void finish4(uint index, vec4 given, uint valid, uint width) {
    if (width == 4) {
        if (valid > 0) finish_wide(index, given);
        return;
    }
    for (uint i = 0; i < 4; i++) {
        if (i < valid) finish_narrow(index + i, given);
        given = given.yzwx;
    }
}
