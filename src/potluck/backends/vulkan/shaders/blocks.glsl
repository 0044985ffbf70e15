// Unpacks any of ggml's block formats. The constants are the fields of `Layout` in backends/blocks.py, which
// also explains strips and runs. The driver folds them, so that only one format's arithmetic is left.

layout(constant_id = 300) const uint BLOCK_SIZE = 32;
layout(constant_id = 301) const uint BLOCK_NBYTES = 18;
layout(constant_id = 302) const uint BLOCK_GROUP = 32;
layout(constant_id = 303) const uint BLOCK_STACKED = 2;
layout(constant_id = 304) const uint BLOCK_SCALE = 0;
layout(constant_id = 305) const bool BLOCK_POWER_OF_TWO = false;
layout(constant_id = 306) const uint BLOCK_OFFSET = 0;
layout(constant_id = 307) const int BLOCK_OFFSET_SIGN = 0;
layout(constant_id = 308) const uint BLOCK_LEVELS0 = 0;
layout(constant_id = 309) const uint BLOCK_LEVELS1 = 0;
layout(constant_id = 310) const uint BLOCK_LEVELS2 = 0;
layout(constant_id = 311) const uint BLOCK_LEVELS3 = 0;
layout(constant_id = 312) const uint ALIGNMENT = 1;  // Of every block, in bytes, up to 16.
layout(constant_id = 313) const uint WORDS = 4;  // In a strip: 1, 2 or 4. A run has four elements for each.

struct Part { uint start, width, span, skipped; };
struct Numbers { Part low, high; uint flip, zero; };

#define DECLARE_PART(X, id) \
    layout(constant_id = id) const uint X##_START = 0; \
    layout(constant_id = id + 1) const uint X##_WIDTH = 0; \
    layout(constant_id = id + 2) const uint X##_SPAN = 1; \
    layout(constant_id = id + 3) const uint X##_SKIPPED = 0;
#define DECLARE_NUMBERS(X, id) \
    DECLARE_PART(X##_LOW, id) \
    DECLARE_PART(X##_HIGH, id + 4) \
    layout(constant_id = id + 8) const uint X##_FLIP = 0; \
    layout(constant_id = id + 9) const uint X##_ZERO = 0;
DECLARE_NUMBERS(BLOCK_CODES, 320)
DECLARE_NUMBERS(BLOCK_SCALES, 330)
DECLARE_NUMBERS(BLOCK_OFFSETS, 340)
#define PART(X) Part(X##_START, X##_WIDTH, X##_SPAN, X##_SKIPPED)
#define NUMBERS(X) Numbers(PART(X##_LOW), PART(X##_HIGH), X##_FLIP, X##_ZERO)

const uint RUN = 4 * WORDS, STRIPS = BLOCK_SIZE / RUN / BLOCK_STACKED;  // In a block.
const bool HAS_TABLE = (BLOCK_LEVELS0 | BLOCK_LEVELS1 | BLOCK_LEVELS2 | BLOCK_LEVELS3) != 0;

#define READ_ONLY(name, type, size) \
    layout(buffer_reference, std430, buffer_reference_align = size) readonly buffer name { type value; }
READ_ONLY(BlockByte, uint8_t, 1);
READ_ONLY(BlockShort, uint16_t, 2);
READ_ONLY(BlockWord, uint, 4);
READ_ONLY(BlockWord2, uvec2, 8);
READ_ONLY(BlockWord4, uvec4, 16);

shared float level_table[16];

// Every thread of the workgroup must call this first.
void prepare_levels() {
    if (!HAS_TABLE) return;
    uint code = gl_LocalInvocationIndex;
    uint word = code < 4 ? BLOCK_LEVELS0 : code < 8 ? BLOCK_LEVELS1 : code < 12 ? BLOCK_LEVELS2 : BLOCK_LEVELS3;
    if (code < 16) level_table[code] = float(bitfieldExtract(int(word), int(code % 4 * 8), 8));
    barrier();
}

// The WORDS words at `at`, which is a whole number of strips past byte `start` of a block.
uvec4 load_strip(const uint64_t at, const uint start) {
    uint low_bits = ALIGNMENT | start;
    if (WORDS == 4 && low_bits % 16 == 0) return BlockWord4(at).value;
    if (WORDS >= 2 && low_bits % 8 == 0) return uvec4(BlockWord2(at).value, WORDS == 4 ? BlockWord2(at + 8).value : uvec2(0));
    uvec4 words = uvec4(0);
    uint excess = low_bits % 4 == 0 ? 0 : uint(at) & 3u;
    [[unroll]] for (uint i = 0; i < WORDS; i++) words[i] = BlockWord(at - excess + 4 * i).value;
    if (low_bits % 4 == 0) return words;
    // Aligned words are shifted into place. The last is the one with the strip's last byte, so it exists.
    uint last = BlockWord(at + (4 * WORDS - 1) & ~3ul).value;
    [[unroll]] for (uint i = 0; i < WORDS; i++)
        words[i] = uint(packUint2x32(uvec2(words[i], i + 1 < WORDS ? words[(i + 1) % 4] : last)) >> 8 * excess);
    return words;
}

// The two or four bytes at a constant place. Those that lie in the same 16 aligned bytes share a load.
uint load_fixed(const uint64_t block, const uint byte, const uint size) {
    if (ALIGNMENT == 16 && byte % size == 0) {
        uvec4 words = BlockWord4(block + byte / 16 * 16).value;  // Indexed in place, one word gets this alignment.
        return words[byte / 4 % 4] >> byte % 4 * 8;
    }
    if (ALIGNMENT >= 4 && byte % size == 0) return BlockWord(block + byte / 4 * 4).value >> byte % 4 * 8;
    uint bits = 0, step = (ALIGNMENT | byte) % 2 == 0 ? 2 : 1;
    [[unroll]] for (uint i = 0; i < 4; i++)
        if (i < size && i % step == 0)
            bits |= (step == 2 ? uint(BlockShort(block + byte + i).value) : uint(BlockByte(block + byte + i).value)) << 8 * i;
    return bits;
}

uint stacked_in(const Part part) { return 8 / max(part.width, 1); }
uint mask_of(const Part part) { return (1u << part.width) - 1; }
uint shift_of(const Part part, const uint index) { return (index + part.skipped) / part.span % stacked_in(part) * part.width; }
uint byte_of(const Part part, const uint index) {
    uint place = index + part.skipped;
    return part.start + place / (part.span * stacked_in(part)) * part.span + place % part.span;
}

uint read_part(const Part part, const uint64_t block, const uint index) {
    if (part.width == 0) return 0;
    if (part.width != 6) return uint(BlockByte(block + byte_of(part, index)).value) >> shift_of(part, index) & mask_of(part);
    uint own = load_fixed(block, part.start + part.skipped / 2, 4), rest = load_fixed(block, part.start + 8, 4);
    uint four = index < 4 ? own : (rest >> part.skipped / 2 & 0x0F0F0F0Fu) | (own >> 2 & 0x30303030u);
    return four >> index % 4 * 8 & 63u;
}

// Exact for a number below 2^23, and quicker than a conversion on some GPUs.
float less_zero(const uint number, const uint zero) {
    precise float result = uintBitsToFloat(0x4B000000u | number) - float(0x800000 + zero);
    return result;
}

float group_factor(const Numbers numbers, const uint64_t block, const uint group) {
    if (numbers.low.width == 0) return 1.0;
    uint bits = read_part(numbers.low, block, group) | read_part(numbers.high, block, group) << numbers.low.width;
    return less_zero(bits ^ numbers.flip, numbers.zero);
}

// The column at which a run starts. `strip` counts from the start of a row.
uint first_column(const uint strip, const uint run) {
    uint byte = strip * RUN, span = BLOCK_CODES_LOW_SPAN;
    return (byte / span * BLOCK_STACKED + run) * span + byte % span;
}

// An element is `scale * level + offset`. Each of the first WORDS words holds four codes, a byte each.
struct Run { uvec4 codes; float scale, offset; };

Run unpack_run(const uint64_t row, const uint strip, const uint run) {
    uint64_t block = row + strip / STRIPS * BLOCK_NBYTES;
    Part low = PART(BLOCK_CODES_LOW), high = PART(BLOCK_CODES_HIGH);
    uint own = strip % STRIPS, index = first_column(own, run);
    uvec4 codes = load_strip(block + (low.start + own * RUN), low.start) >> run * low.width & mask_of(low) * 0x01010101u;
    if (high.width > 0 && high.span == 1) {  // A bit for each element, in order. The product spreads four to bytes.
        uint bits = BLOCK_SIZE == 32 ? load_fixed(block, high.start, 4) >> index : load_fixed(block + index / 16 * 2, high.start, 2) >> index % 16;
        codes |= ((uvec4(bits) >> uvec4(0, 4, 8, 12) & 15u) * 0x00204081u & 0x01010101u) << low.width;
    } else if (high.width > 0) {
        // Where a strip's runs have their high bits in the same bytes, saying so lets them share the load.
        bool same = low.span % high.span == 0 && high.span * stacked_in(high) % (low.span * BLOCK_STACKED) == 0;
        uvec4 words = load_strip(block + byte_of(high, same ? first_column(own, 0) : index), high.start);
        codes |= (words >> shift_of(high, index) & mask_of(high) * 0x01010101u) << low.width;
    }
    float scale, offset = 0.0;
    if (BLOCK_POWER_OF_TWO) {
        uint power = uint(BlockByte(block + BLOCK_SCALE).value);
        scale = uintBitsToFloat(power < 2 ? 0x00200000u << power : power - 1 << 23);
    } else {
        scale = unpackHalf2x16(load_fixed(block, BLOCK_SCALE, 2)).x;
    }
    if (BLOCK_OFFSET_SIGN != 0) {
        offset = unpackHalf2x16(load_fixed(block, BLOCK_OFFSET, 2)).x * float(BLOCK_OFFSET_SIGN);
        offset *= group_factor(NUMBERS(BLOCK_OFFSETS), block, index / BLOCK_GROUP);
    }
    scale *= group_factor(NUMBERS(BLOCK_SCALES), block, index / BLOCK_GROUP);
    return Run(codes ^ BLOCK_CODES_FLIP * 0x01010101u, scale, offset);
}

vec4 levels_of(const uint codes) {
    if (HAS_TABLE) return vec4(level_table[codes & 15u], level_table[codes >> 8 & 15u], level_table[codes >> 16 & 15u], level_table[codes >> 24]);
    // As in `less_zero`. Under the exponent of 2^15, a word's second byte counts in ones, and needs no shift.
    uvec4 bits = uvec2(codes, codes >> 16).xxyy & uvec2(0xFF, 0xFF00).xyxy | uvec2(0x4B000000, 0x47000000).xyxy;
    precise vec4 levels = uintBitsToFloat(bits) - (vec2(0x800000, 0x8000).xyxy + float(BLOCK_CODES_ZERO));
    return levels;
}
