// Unpacks `count` strips of blocks into a dense tensor. A thread takes one strip.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "memory.glsl"
#include "blocks.glsl"

layout(constant_id = 210) const uint TYPE = F32;
// The source is stretches of so many strips, such as some rows of each expert, which start GAP bytes apart.
layout(constant_id = 211) const uint STRETCH = 0;  // 0 if there is only one.
layout(constant_id = 212) const uint GAP = 0;

uvec4 encode4(vec4 x) {
    uvec4 bits;
    [[unroll]] for (uint i = 0; i < 4; i++) bits[i] = encode(TYPE, Number(x[i], 0)).x;
    return bits;
}

void main() {
    prepare_levels();
    uint strip = group_index() * THREADS + gl_LocalInvocationIndex;
    if (strip >= count) return;
    uint stretch = STRETCH == 0 ? 0 : strip / max(STRETCH, 1);
    Run runs[BLOCK_STACKED];
    [[unroll]] for (uint run = 0; run < BLOCK_STACKED; run++)
        runs[run] = unpack_run(address[OPERANDS] + stretch * GAP, strip - stretch * STRETCH, run);
    [[unroll]] for (uint run = 0; run < BLOCK_STACKED; run++) {
        uint64_t at = element(address[OUTPUT], TYPE, int(first_column(strip, run)));
        uvec4 bits[WORDS];
        [[unroll]] for (uint i = 0; i < WORDS; i++) {
            vec4 x = levels_of(runs[run].codes[i]) * runs[run].scale;
            bits[i] = encode4(BLOCK_OFFSET_SIGN == 0 ? x : x + runs[run].offset);
        }
        [[unroll]] for (uint i = 0; i < WORDS; i++) {
            if (TYPE == F32 || WORDS == 1) store_bits4(element(at, TYPE, int(4 * i)), size_of(TYPE), bits[i]);
            else if (i % 2 == 0) Word4(at + 8 * i).value = uvec4(bits[i].xz, bits[(i + 1) % WORDS].xz) | uvec4(bits[i].yw, bits[(i + 1) % WORDS].yw) << 16;
        }
    }
}
