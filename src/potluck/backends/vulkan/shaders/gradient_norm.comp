// Clipping. Each tile sums its gradients' squares. Then one workgroup turns the sums into a factor.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "memory.glsl"
#include "adamw.glsl"

layout(constant_id = 212) const bool LAST = false;

shared float sums[THREADS];

void main() {
    if (group_index() >= groups) return;
    uint thread = gl_LocalInvocationIndex;
    float sum = 0.0;
    if (LAST) {
        for (uint i = thread; i < count; i += THREADS) sum += Floats(address[SUMS]).floats[i];
    } else {
        Row row = own_row();
        uint start = (group_index() - row.first_tile) * TILE;
        [[unroll]] for (uint i = 0; i < TILE / 4 / THREADS; i++) {
            uint at = start + (i * THREADS + thread) * 4;
            if (at >= row.count) continue;
            vec4 g = mix(vec4(0), load_float4(row.grad, TYPE, int(at)), lessThan(at + uvec4(0, 1, 2, 3), uvec4(row.count)));
            sum += dot(g, g);
        }
    }
    sums[thread] = sum;
    for (uint span = THREADS / 2; span > 0; span /= 2) {
        barrier();
        if (thread < span) sums[thread] += sums[thread + span];
    }
    if (thread != 0) return;
    if (LAST) {
        float scale = Floats(address[RULES]).floats[0], max_norm = Floats(address[RULES]).floats[1];
        float ratio = max_norm / (sqrt(sums[0]) * scale + 1e-6);  // As clip_grad_norm_, which passes a NaN on.
        sums[0] = ratio >= 1.0 ? scale : scale * ratio;
    }
    Floats(address[OUTPUT]).floats[group_index()] = sums[0];
}
