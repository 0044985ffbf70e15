// What every shader starts with: its arguments, and typed loads and stores by device address.
// A type is always a specialization constant, so the driver keeps one branch of each function.

#extension GL_EXT_buffer_reference : require
#extension GL_EXT_control_flow_attributes : require
#extension GL_EXT_shader_16bit_storage : require
#extension GL_EXT_shader_8bit_storage : require
#extension GL_EXT_shader_explicit_arithmetic_types_int64 : require
#extension GL_EXT_spirv_intrinsics : require

#include "codes.glsl"

// SignedZeroInfNanPreserve for 32 bits: masks hold infinities, and a NaN must reach the output.
spirv_execution_mode(capabilities = [4466], 4461, 32);

layout(local_size_x_id = 200) in;
layout(constant_id = 201) const uint THREADS = 128;

layout(push_constant) uniform Arguments {
    uint64_t address[ADDRESSES];
    uint groups;
    uint count;  // The outermost size, which stays out of the pipeline so that many shapes share one.
};

#define POINTER(name, type, size) \
    layout(buffer_reference, std430, buffer_reference_align = size) buffer name { type value; }
POINTER(Byte, uint8_t, 1);
POINTER(Short, uint16_t, 2);
POINTER(Word, uint, 4);
POINTER(Word2, uvec2, 8);
POINTER(Word4, uvec4, 16);

layout(buffer_reference, std430, buffer_reference_align = 4) readonly buffer Table { uint words[]; };

// A size that changes from call to call is in half of an address that the dispatch has no use for, or, once
// those run out, in a table. `Sizes` in dispatch.py gives the codes. Each is a constant, so no test remains.
#define VARIES(code) ((code) >> 8 == AT_RUN_TIME)
uint size_from(const uint code) {
    uint place = code & 0xFFu;
    if (!VARIES(code)) return code;
    if (place >= 2 * ADDRESSES) return Table(address[TABLE]).words[place - 2 * ADDRESSES];
    return uint(address[min(place / 2, TABLE)] >> place % 2 * 32);
}

// Declares a number that is either a constant of the pipeline or an argument of the dispatch.
#define SIZE(type, name, id) layout(constant_id = id) const uint name##_CODE = 1; type name = type(size_from(name##_CODE))

// n / divisor for n below 2^31, in a multiplication and a shift. `inverse` is from dispatch.py.
uint divided(const uint n, const uint divisor, const uint inverse) {
    uint high, low;
    umulExtended(2 * n, inverse, high, low);
    return high >> findMSB(divisor - 1) + 1;
}

#define INFINITY uintBitsToFloat(0x7F800000u)
#define NAN uintBitsToFloat(0x7FC00000u)

// A value in a register. Its type says which half means something, and the driver drops the other.
struct Number {
    float f;
    int64_t n;
};

// A large grid is folded into two axes, so the last row may hold groups beyond `groups`.
uint group_index() { return gl_WorkGroupID.y * gl_NumWorkGroups.x + gl_WorkGroupID.x; }

uint size_of(uint type) { return type == I64 ? 8 : type == F32 || type == I32 ? 4 : type >= I8 ? 1 : 2; }

uint64_t element(uint64_t base, uint type, int offset) { return base + int64_t(offset) * int(size_of(type)); }

// Rounds to nearest even by hand, since a driver's own conversion may truncate.
float round_half(float x) {
    uint bits = floatBitsToUint(x);
    float normal = uintBitsToFloat((bits + 0xFFFu + (bits >> 13 & 1u)) & ~0x1FFFu);
    float tiny = roundEven(x * 16777216.0) * (1.0 / 16777216.0);
    return abs(x) < 6.103515625e-5 ? tiny : abs(x) < 65520.0 ? normal : x * INFINITY;
}

float round_bfloat(float x) {
    uint bits = floatBitsToUint(x);
    return isnan(x) ? NAN : uintBitsToFloat((bits + 0x7FFFu + (bits >> 16 & 1u)) & 0xFFFF0000u);
}

float decode_float(uint type, uint bits) {
    return type == F32 ? uintBitsToFloat(bits) : type == F16 ? unpackHalf2x16(bits).x : uintBitsToFloat(bits << 16);
}

int64_t narrow_integer(uint type, int bits) {
    return type == U8 ? bits & 0xFF : bitfieldExtract(bits, 0, int(8 * size_of(type)));
}

Number decode(uint type, uvec2 bits) {
    return Number(decode_float(type, bits.x), type == I64 ? int64_t(packUint2x32(bits)) : narrow_integer(type, int(bits.x)));
}

uvec2 encode(uint type, Number x) {
    if (type == F32) return uvec2(floatBitsToUint(x.f), 0);
    if (type == F16) return uvec2(packHalf2x16(vec2(round_half(x.f), 0)), 0);
    if (type == BF16) return uvec2(floatBitsToUint(round_bfloat(x.f)) >> 16, 0);
    return unpackUint2x32(uint64_t(x.n));
}

uvec2 load_bits(uint64_t at, uint size) {
    if (size == 8) return Word2(at).value;
    if (size == 4) return uvec2(Word(at).value, 0);
    if (size == 2) return uvec2(uint(Short(at).value), 0);
    return uvec2(uint(Byte(at).value), 0);
}

void store_bits(uint64_t at, uint size, uvec2 bits) {
    if (size == 8) Word2(at).value = bits;
    else if (size == 4) Word(at).value = bits.x;
    else if (size == 2) Short(at).value = uint16_t(bits.x);
    else Byte(at).value = uint8_t(bits.x);
}

// Four neighbours of up to 4 bytes each, at an address aligned to all four. Higher bits may be set.
uvec4 load_bits4(uint64_t at, uint size) {
    if (size == 4) return Word4(at).value;
    if (size == 2) return Word2(at).value.xxyy >> uvec4(0, 16, 0, 16);
    return uvec4(Word(at).value) >> uvec4(0, 8, 16, 24);
}

void store_bits4(uint64_t at, uint size, uvec4 bits) {
    if (size == 4) Word4(at).value = bits;
    else if (size == 2) Word2(at).value = (bits.xz & 0xFFFFu) | bits.yw << 16;
    else Word(at).value = (bits.x & 0xFFu) | (bits.y & 0xFFu) << 8 | (bits.z & 0xFFu) << 16 | bits.w << 24;
}

float load_float(uint64_t base, uint type, int offset) {
    uint64_t at = element(base, type, offset);
    return decode_float(type, type == F32 ? Word(at).value : uint(Short(at).value));
}

vec4 decode_pairs(uint type, uvec2 bits) {
    if (type == F16) return vec4(unpackHalf2x16(bits.x), unpackHalf2x16(bits.y));
    return uintBitsToFloat(uvec4(bits.x << 16, bits.x & 0xFFFF0000u, bits.y << 16, bits.y & 0xFFFF0000u));
}

vec4 load_float4(uint64_t base, uint type, int offset) {
    uint64_t at = element(base, type, offset);
    return type == F32 ? uintBitsToFloat(Word4(at).value) : decode_pairs(type, Word2(at).value);
}

// Four floats `stride` apart, of which only the first `valid` exist; the others are 0.
vec4 gather_float4(uint64_t base, uint type, int offset, int stride, uint valid) {
    vec4 x = vec4(0);
    [[unroll]] for (int i = 0; i < 4; i++)
        if (i < valid) x[i] = load_float(base, type, offset + i * stride);
    return x;
}
