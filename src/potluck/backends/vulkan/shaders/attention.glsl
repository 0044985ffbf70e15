// The operands of every attention shader. ir/attention.py says what they mean.

#extension GL_KHR_shader_subgroup_basic : require
#extension GL_KHR_shader_subgroup_shuffle : require
#extension GL_KHR_shader_subgroup_vote : require

layout(constant_id = 202) const uint SUBGROUP = 32;
layout(constant_id = 210) const uint HEADS = 1;  // Of the keys and values.
layout(constant_id = 211) const uint SHARING = 1;  // Query heads to each of those.
SIZE(uint, KEYS, 212);
SIZE(uint, PAGES, 213);  // In a paged cache.
layout(constant_id = 214) const uint DEPTH = 4;
layout(constant_id = 215) const uint VALUE_DEPTH = 4;
layout(constant_id = 216) const float SCALE = 1.0;
layout(constant_id = 217) const float SOFTCAP = 0.0;
layout(constant_id = 218) const bool CAUSAL = false;
layout(constant_id = 219) const uint WORD = 4;  // Neighbours along the depth that are loaded together: 4, or 8 of 16 bits.
layout(constant_id = 220) const uint PAGE = 64;

// Each is [batch, heads, rows, columns]. SLOT is its place among the addresses, or 0 if there is no such operand.
#define OPERAND(X, id) \
    layout(constant_id = id) const uint X##_SLOT = 0; \
    layout(constant_id = id + 1) const uint X##_TYPE = F32; \
    layout(constant_id = id + 2) const bool X##_WIDE = false;  /* A word is one aligned load. */ \
    SIZE(int, X##_BATCH, id + 3); \
    SIZE(int, X##_HEAD, id + 4); \
    SIZE(int, X##_ROW, id + 5); \
    SIZE(int, X##_COLUMN, id + 6);
OPERAND(QUERY, 300)
OPERAND(KEY, 310)
OPERAND(VALUE, 320)
OPERAND(MASK, 330)
OPERAND(SPANS, 340)
OPERAND(PAGE_TABLE, 350)

uint batch;

#define HAS(X) (X##_SLOT != 0)
#define AT(X, head, row, column) element(address[X##_SLOT], X##_TYPE, \
    int(batch) * X##_BATCH + int(head) * X##_HEAD + int(row) * X##_ROW + int(column) * X##_COLUMN)
#define LOAD_WORD(X, head, row, word, depth) \
    load_word(AT(X, head, row, (word) * WORD), X##_TYPE, X##_COLUMN, X##_WIDE, depth - (word) * WORD)

// Where a running maximum starts. It is finite, so that a masked score less the maximum is never NaN.
const float LOWEST = -3.4028234663852886e38;

// Numbered so that neighbours share a subgroup, which gl_LocalInvocationIndex does not promise.
uint thread_index() { return gl_SubgroupID * SUBGROUP + gl_SubgroupInvocationID; }

// The bits of WORD elements, as they would lie in memory. Only the first `valid` exist, and the others are 0.
uvec4 load_word(uint64_t at, uint type, int stride, bool wide, uint valid) {
    if (wide) return WORD * size_of(type) == 16 ? Word4(at).value : uvec4(Word2(at).value, 0, 0);
    uvec4 bits = uvec4(0);
    [[unroll]] for (uint i = 0; i < WORD; i++) {
        if (i >= valid) continue;
        uint64_t own = element(at, type, int(i) * stride);
        if (type == F32) bits[i % 4] = Word(own).value;
        else bits[i / 2] |= uint(Short(own).value) << i % 2 * 16;
    }
    return bits;
}

// The first or second four elements of a word.
vec4 quad_of(uvec4 bits, uint type, uint which) {
    return type == F32 ? uintBitsToFloat(bits) : decode_pairs(type, which == 0 ? bits.xy : bits.zw);
}

// The first key that a query may see, and one past the last.
uvec2 span_of(uint query) {
    if (!HAS(SPANS)) return uvec2(0, CAUSAL ? min(query + 1, KEYS) : KEYS);
    ivec2 span = ivec2(Word(AT(SPANS, 0, query, 0)).value, Word(AT(SPANS, 0, query, 1)).value);
    return uvec2(clamp(span, 0, int(KEYS)));
}

bool within(uint index, uvec2 range) { return index >= range.x && index < range.y; }

// What the mask adds to a score.
float bias_of(uint head, uint query, uint key) {
    if (!HAS(MASK)) return 0.0;
    uint64_t at = AT(MASK, head, query, key);
    if (MASK_TYPE == U8) return uint(Byte(at).value) != 0 ? 0.0 : -INFINITY;
    return load_float(at, MASK_TYPE, 0);
}

uint page_of(uint key) { return HAS(PAGE_TABLE) ? Word(AT(PAGE_TABLE, 0, 0, key / PAGE)).value : 0; }

// The row of the keys and values that holds a key.
uint slot_of(uint key, uint page) { return HAS(PAGE_TABLE) ? uint(checked(page, PAGES)) * PAGE + key % PAGE : key; }
