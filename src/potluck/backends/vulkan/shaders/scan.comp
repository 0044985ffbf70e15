// Running sums or products along rows of LENGTH elements that are GAP apart, a workgroup to a row.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "memory.glsl"

SIZE(uint, LENGTH, 210);
SIZE(uint, GAP, 211);
layout(constant_id = 212) const uint TYPE = F32;
layout(constant_id = 213) const bool PRODUCT = false;

uint SHARE = (LENGTH + THREADS - 1) / THREADS;

shared float floats[THREADS];
shared int64_t integers[THREADS];

Number combine(Number a, Number b) { return PRODUCT ? Number(a.f * b.f, a.n * b.n) : Number(a.f + b.f, a.n + b.n); }

Number load(int offset) { return decode(TYPE, load_bits(element(address[OPERANDS], TYPE, offset), size_of(TYPE))); }

void main() {
    uint row = group_index(), thread = gl_LocalInvocationIndex;
    if (row >= groups) return;
    uint start = row / GAP * GAP * LENGTH + row % GAP, first = thread * SHARE;
    // Mesa 22 crashes on a constant choice between two structures.
    Number identity = Number(PRODUCT ? 1.0 : 0.0, PRODUCT ? 1l : 0l), total = identity;
    for (uint i = 0; i < SHARE; i++)
        if (first + i < LENGTH) total = combine(total, load(int(start + (first + i) * GAP)));
    floats[thread] = total.f;
    integers[thread] = total.n;
    barrier();
    total = identity;
    for (uint i = 0; i < thread; i++) total = combine(total, Number(floats[i], integers[i]));
    for (uint i = 0; i < SHARE; i++) {
        if (first + i >= LENGTH) continue;
        int offset = int(start + (first + i) * GAP);
        total = combine(total, load(offset));
        store_bits(element(address[OUTPUT], TYPE, offset), size_of(TYPE), encode(TYPE, total));
    }
}
