// Element-wise fusion with no compiler at run time.
//
// A program is a list of steps held in specialization constants (see program.py). The loops below
// interpret it, and since every trip count, code and stride is a constant, the driver unrolls and
// folds them into straight code. Every kernel ends in `finish`, so any can have a fused epilogue.
// No step may hold a loop of unknown length: Mesa's drivers would then leave the whole interpreter rolled.

#include "functions.glsl"

#define DECLARE(name, id) layout(constant_id = id) const uint name = 0;
#define DECLARE8(n) DECLARE(w##n##_0, n) DECLARE(w##n##_1, n + 1) DECLARE(w##n##_2, n + 2) DECLARE(w##n##_3, n + 3) \
    DECLARE(w##n##_4, n + 4) DECLARE(w##n##_5, n + 5) DECLARE(w##n##_6, n + 6) DECLARE(w##n##_7, n + 7)
#define LIST8(n) w##n##_0, w##n##_1, w##n##_2, w##n##_3, w##n##_4, w##n##_5, w##n##_6, w##n##_7
DECLARE8(0) DECLARE8(8) DECLARE8(16) DECLARE8(24) DECLARE8(32) DECLARE8(40) DECLARE8(48) DECLARE8(56)
DECLARE8(64) DECLARE8(72) DECLARE8(80) DECLARE8(88) DECLARE8(96) DECLARE8(104) DECLARE8(112) DECLARE8(120)
DECLARE8(128) DECLARE8(136) DECLARE8(144) DECLARE8(152) DECLARE8(160) DECLARE8(168)

layout(constant_id = 180) const uint RANK = 1;
layout(constant_id = 181) const uint INPUTS = 0;
layout(constant_id = 182) const uint STEPS = 1;
layout(constant_id = 183) const uint WIDTH = 1;  // Neighbours that one call computes: 1 or 4.
layout(constant_id = 184) const uint RESULT = 0;  // The step whose value is written.
layout(constant_id = 185) const uint WRITE = WRITE_PLAIN;
layout(constant_id = 186) const uint TARGET = 0;  // The step that gives a scatter's offset.
layout(constant_id = 187) const uint USED_LOW = 0;  // A bit for each code among the steps.
layout(constant_id = 188) const uint USED_HIGH = 0;

// The driver drops unused codes before it unrolls anything, and so compiles many times faster.
#define IS(code) (((code < 32 ? USED_LOW : USED_HIGH) >> code % 32 & 1u) != 0 && op == code)

uint table[FIRST_STEP + 2 * MAX_STEPS];
Number reduced[2];  // Set by a kernel that reduces.
Number results[4];
int targets[4];
uint position[MAX_RANK];  // Innermost first.

void load_program() {
    table = uint[](LIST8(0), LIST8(8), LIST8(16), LIST8(24), LIST8(32), LIST8(40), LIST8(48), LIST8(56),
                   LIST8(64), LIST8(72), LIST8(80), LIST8(88), LIST8(96), LIST8(104), LIST8(112), LIST8(120),
                   LIST8(128), LIST8(136), LIST8(144), LIST8(152), LIST8(160), LIST8(168));
}

int stride_of(uint operand, uint axis) { return int(table[FIRST_OPERAND + operand * OPERAND_WORDS + axis]); }
uint type_of(uint operand) { return table[FIRST_OPERAND + operand * OPERAND_WORDS + MAX_RANK]; }
bool is_wide(uint operand) { return table[FIRST_OPERAND + operand * OPERAND_WORDS + MAX_RANK + 1] != 0; }

int offset_of(uint operand) {
    int offset = 0;
    [[unroll]] for (uint axis = 0; axis < RANK; axis++) offset += int(position[axis]) * stride_of(operand, axis);
    return offset;
}

// The steps that also combine the elements of a reduction.
Number combine(uint op, Number a, Number b) {
    if (op == OP_ADD) return Number(a.f + b.f, a.n + b.n);
    if (op == OP_MUL) return Number(multiply(a.f, b.f), a.n * b.n);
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

// `whole` says that the arguments are integers. `word` is the step's immediate.
Number apply(uint op, bool whole, uint word, Number a, Number b, Number c) {
    Number y = Number(0, 0);
    if (IS(OP_REDUCED)) y = (word & 1u) == 0 ? reduced[0] : reduced[1];
    if (IS(OP_CONSTANT)) y = Number(uintBitsToFloat(word), int(word));
    if (IS(OP_HIGH)) y.n = int64_t(packUint2x32(uvec2(uint(a.n), word)));
    if (IS(OP_FETCH)) y = decode(word >> 3, load_bits(element(address[word & 7u], word >> 3, int(a.n)), size_of(word >> 3)));
    if (IS(OP_ADD)) y = combine(OP_ADD, a, b);
    if (IS(OP_MUL)) y = combine(OP_MUL, a, b);
    if (IS(OP_MAX)) y = combine(OP_MAX, a, b);
    if (IS(OP_MIN)) y = combine(OP_MIN, a, b);
    if (IS(OP_SUB)) y = Number(a.f - b.f, a.n - b.n);
    if (IS(OP_ABS)) y = Number(abs(a.f), abs(a.n));
    if (IS(OP_NEG)) y = Number(-a.f, -a.n);
    if (IS(OP_WHERE)) y = Number(a.n != 0 ? b.f : c.f, a.n != 0 ? b.n : c.n);
    if (IS(OP_EQ)) y.n = int(whole ? a.n == b.n : a.f == b.f);
    if (IS(OP_NE)) y.n = int(whole ? a.n != b.n : a.f != b.f);
    if (IS(OP_LT)) y.n = int(whole ? less(a.n, b.n) : a.f < b.f);
    if (IS(OP_LE)) y.n = int(whole ? !less(b.n, a.n) : a.f <= b.f);
    if (IS(OP_CONVERT)) y = Number(float(a.n), int64_t(a.f));
    if (IS(OP_NARROW)) y = Number(word == F16 ? round_half(a.f) : round_bfloat(a.f), narrow_integer(word, int(a.n)));
    if (IS(OP_AND)) y.n = a.n & b.n;
    if (IS(OP_OR)) y.n = a.n | b.n;
    if (IS(OP_XOR)) y.n = a.n ^ b.n;
    if (IS(OP_QUOTIENT)) y.n = quotient(a.n, b.n);
    if (IS(OP_CHECK)) y.n = checked(a.n, word);
    if (IS(OP_WRAP)) y.n = checked(less(a.n, 0l) ? a.n + word : a.n, word);
    if (IS(OP_DIV)) y.f = divide(a.f, b.f);
    if (IS(OP_FMOD)) y.f = exact_fmod(a.f, b.f);
    if (IS(OP_POW)) y.f = power(a.f, b.f);
    if (IS(OP_EXP)) y.f = exponential(a.f);
    if (IS(OP_EXPM1)) y.f = exponential_minus_one(a.f);
    if (IS(OP_LOG)) y.f = logarithm(a.f, a.f - 1.0);
    if (IS(OP_LOG1P)) y.f = logarithm(a.f + 1.0, a.f);
    if (IS(OP_SQRT)) y.f = sqrt(a.f);
    if (IS(OP_RSQRT)) y.f = inversesqrt(a.f);
    if (IS(OP_SIN) || IS(OP_COS)) y.f = sine(a.f, op - OP_SIN);
    if (IS(OP_TANH)) y.f = hyperbolic_tangent(a.f);
    if (IS(OP_ERF)) y.f = error_function(a.f);
    if (IS(OP_FLOOR)) y.f = floor(a.f);
    if (IS(OP_CEIL)) y.f = ceil(a.f);
    if (IS(OP_TRUNC)) y.f = trunc(a.f);
    if (IS(OP_ROUND)) y.f = roundEven(a.f);
    if (IS(OP_ORDER)) y.n = isnan(a.f) ? 0x7FFFFFFF : floatBitsToInt(abs(a.f)) * (a.f < 0.0 ? -1 : 1);
    if (IS(OP_UNIFORM)) y.f = uniform_random(a.n, b.n);
    return y;
}

// Runs the first `steps` steps on WIDTH elements from `index`, and leaves step `result` in `results`.
void evaluate(uint index, vec4 given, uint steps, uint result) {
    [[unroll]] for (uint axis = 0; axis < RANK; axis++) {
        uint size = max(table[axis], 1u);
        position[axis] = axis == RANK - 1 ? index : index % size;
        index /= size;
    }
    Number inputs[MAX_INPUTS * 4];
    [[unroll]] for (uint k = 0; k < INPUTS; k++) {
        uint type = type_of(k);
        int offset = offset_of(k);
        uvec4 wide = uvec4(0);
        if (is_wide(k)) wide = load_bits4(element(address[k], type, offset), size_of(type));
        [[unroll]] for (uint lane = 0; lane < WIDTH; lane++) {
            int at = offset + int(lane) * stride_of(k, 0);
            if (type == POSITION) inputs[k * 4 + lane] = Number(0, int(address[k]) + at);
            else if (is_wide(k)) inputs[k * 4 + lane] = decode(type, uvec2(wide[lane], 0));
            else inputs[k * 4 + lane] = decode(type, load_bits(element(address[k], type, at), size_of(type)));
        }
    }
    [[unroll]] for (uint lane = 0; lane < WIDTH; lane++) {
        Number values[MAX_STEPS];
        values[0] = Number(0, 0);
        [[unroll]] for (uint i = 0; i < steps; i++) {
            uint code = table[FIRST_STEP + 2 * i], word = table[FIRST_STEP + 2 * i + 1], op = code & 63u;
            if (op == OP_INPUT) values[i] = inputs[(word & 7u) * 4 + lane];
            else if (op == OP_GIVEN) values[i] = Number(given[lane], 0);
            else values[i] = apply(op, (code & 64u) != 0, word, values[code >> 8 & 63u], values[code >> 16 & 63u], values[code >> 24]);
        }
        results[lane] = values[result];
        targets[lane] = WRITE == WRITE_PLAIN ? 0 : int(values[TARGET].n);
    }
}

void accumulate(uint64_t at, float x) {
    uint seen = Word(at).value, expected;
    do {
        expected = seen;
        seen = atomicCompSwap(Word(at).value, expected, floatBitsToUint(uintBitsToFloat(expected) + x));
    } while (seen != expected);
}

// Writes the first `lanes` of `results` at the position of the last `evaluate`.
void write_results(uint lanes) {
    uint type = type_of(OUTPUT);
    int offset = offset_of(OUTPUT);
    uvec4 wide = uvec4(0);
    [[unroll]] for (uint lane = 0; lane < lanes; lane++) {
        uint64_t at = element(address[OUTPUT], type, offset + int(lane) * stride_of(OUTPUT, 0) + targets[lane]);
        uvec2 bits = encode(type, results[lane]);
        if (is_wide(OUTPUT)) wide[lane] = bits.x;
        else if (WRITE == WRITE_ACCUMULATE) accumulate(at, results[lane].f);
        else store_bits(at, size_of(type), bits);
    }
    if (is_wide(OUTPUT)) store_bits4(element(address[OUTPUT], type, offset), size_of(type), wide);
}

// Runs the program on WIDTH of a kernel's results, and writes them. `index` counts them in row-major order.
void finish(uint index, vec4 given) {
    evaluate(index, given, STEPS, RESULT);
    write_results(WIDTH);
}

// The same for four neighbours, of which the first `valid` exist. With a WIDTH of 4, all or none do.
void finish4(uint index, vec4 given, uint valid) {
    for (uint i = 0; i < 4 / WIDTH; i++) {
        if (i < valid) finish(index + i, given);
        given = given.yzwx;
    }
}
