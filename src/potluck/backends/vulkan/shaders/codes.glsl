// The numbers that Python and the shaders share. Python reads this file.

// Element types. POSITION is an operand with no memory, whose value is its offset.
const uint F32 = 0, F16 = 1, BF16 = 2, I64 = 3, I32 = 4, I16 = 5, I8 = 6, U8 = 7, POSITION = 8;

// Places in the table of addresses. A program's inputs come first.
const uint MAX_INPUTS = 8, OUTPUT = 8, FAULT = 9, OPERANDS = 10, TABLE = 14, ADDRESSES = 15;

// A size's code is the size itself, unless its upper 24 bits are these. Its lowest 8 then say where it is.
const uint AT_RUN_TIME = 8388609;

const uint FAULT_INDEX = 1, FAULT_DIVISION = 2;

// The most axes that a tensor may have, and the most steps in a program.
const uint MAX_RANK = 6, MAX_STEPS = 64;

// Steps that make a value.
const uint OP_INPUT = 0, OP_GIVEN = 1, OP_REDUCED = 2, OP_CONSTANT = 3, OP_HIGH = 4, OP_FETCH = 5;
// Steps on floats or integers.
const uint OP_ADD = 6, OP_SUB = 7, OP_MUL = 8, OP_MAX = 9, OP_MIN = 10, OP_ABS = 11, OP_NEG = 12;
const uint OP_WHERE = 13, OP_EQ = 14, OP_NE = 15, OP_LT = 16, OP_LE = 17, OP_CONVERT = 18, OP_NARROW = 19;
// Steps on integers.
const uint OP_AND = 20, OP_OR = 21, OP_XOR = 22, OP_QUOTIENT = 23, OP_CHECK = 24, OP_WRAP = 25;
// Steps on floats.
const uint OP_DIV = 26, OP_FMOD = 27, OP_POW = 28, OP_EXP = 29, OP_EXPM1 = 30, OP_LOG = 31, OP_LOG1P = 32;
const uint OP_SQRT = 33, OP_RSQRT = 34, OP_SIN = 35, OP_COS = 36, OP_TANH = 37, OP_ERF = 38;
const uint OP_FLOOR = 39, OP_CEIL = 40, OP_TRUNC = 41, OP_ROUND = 42;
// A float as a 32-bit integer of the same order, with NaN on top.
const uint OP_ORDER = 43;
// A random float in [0, 1), from a 64-bit key and a word made of an element's coordinates.
const uint OP_UNIFORM = 44;
// More steps on floats. The quick ones, for softmax and activations, may be a few units off.
const uint OP_LOG2 = 45, OP_LOG10 = 46, OP_QUICK_LOG = 47, OP_QUICK_INVERSE = 48;
