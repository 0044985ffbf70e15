// Running sums or products along rows of LENGTH elements that are GAP apart, a workgroup to a row.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "memory.glsl"

layout(constant_id = 210) const uint LENGTH = 1;
layout(constant_id = 211) const uint GAP = 1;
layout(constant_id = 212) const uint TYPE = F32;
layout(constant_id = 213) const bool PRODUCT = false;

const uint SHARE = (LENGTH + THREADS - 1) / THREADS;

shared float floats[THREADS];
shared int64_t integers[THREADS];

Number combine(Number a, Number b) { return PRODUCT ? Number(a.f * b.f, a.n * b.n) : Number(a.f + b.f, a.n + b.n); }

Number load(int offset) { return decode(TYPE, load_bits(element(address[OPERANDS], TYPE, offset), size_of(TYPE))); }

void main() {
    uint row = group_index(), thread = gl_LocalInvocationIndex;
    if (row >= groups) return;
    uint start = row / GAP * GAP * LENGTH + row % GAP, first = thread * SHARE, end = min(first + SHARE, LENGTH);
    Number identity = PRODUCT ? Number(1, 1) : Number(0, 0), total = identity;
    for (uint i = first; i < end; i++) total = combine(total, load(int(start + i * GAP)));
    floats[thread] = total.f;
    integers[thread] = total.n;
    barrier();
    total = identity;
    for (uint i = 0; i < thread && first < end; i++) total = combine(total, Number(floats[i], integers[i]));
    for (uint i = first; i < end; i++) {
        total = combine(total, load(int(start + i * GAP)));
        store_bits(element(address[OUTPUT], TYPE, int(start + i * GAP)), size_of(TYPE), encode(TYPE, total));
    }
}
