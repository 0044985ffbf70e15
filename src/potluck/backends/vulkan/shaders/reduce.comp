// Runs a program that holds one or two reductions over `count` rows: sums, norms, softmax, pooling.
// Each reduction is a pass over the row, and a last pass writes the row, or its single value.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "memory.glsl"
#include "program.glsl"
#include "team.glsl"

layout(constant_id = 210) const uint LENGTH = 1;
layout(constant_id = 211) const uint MEMBERS = 1;  // Threads to a row.
layout(constant_id = 212) const uint SPACING = 1;  // Above 1, neighbouring threads take neighbouring rows.
layout(constant_id = 213) const bool COLLAPSED = false;  // One value a row.
layout(constant_id = 214) const uint PASSES = 1;
layout(constant_id = 215) const uint FIRST_REDUCTION = 0;  // The steps whose code is OP_REDUCED.
layout(constant_id = 216) const uint SECOND_REDUCTION = 0;

const uint STRIDE = MEMBERS * WIDTH, ROUNDS = (LENGTH + STRIDE - 1) / STRIDE;

Number identity(uint op) {
    if (op == OP_MAX) return Number(-INFINITY, 1l << 63);
    if (op == OP_MIN) return Number(INFINITY, ~(1l << 63));
    return op == OP_MUL ? Number(1, 1) : Number(0, 0);
}

void main() {
    load_program();
    if (group_index() >= groups) return;
    uint thread = thread_index(), member = thread / SPACING % MEMBERS;
    uint row = group_index() * (THREADS / MEMBERS) + thread / (SPACING * MEMBERS) * SPACING + thread % SPACING;
    uint start = min(row, count - 1) * LENGTH;

    [[unroll]] for (uint pass = 0; pass < PASSES; pass++) {
        uint step = pass == 0 ? FIRST_REDUCTION : SECOND_REDUCTION;
        uint code = table[FIRST_STEP + 2 * step], op = table[FIRST_STEP + 2 * step + 1] >> 1;
        Number total = identity(op);
        for (uint round = 0; round < ROUNDS; round++) {
            uint column = round * STRIDE + member * WIDTH;
            if (LENGTH % STRIDE != 0 && column >= LENGTH) continue;
            evaluate(start + column, vec4(0), step, code >> 8 & 63u);
            [[unroll]] for (uint lane = 0; lane < WIDTH; lane++) total = combine(op, total, results[lane]);
        }
        reduced[pass] = team_combine(op, (code & 64u) != 0, total, MEMBERS, SPACING);
    }

    for (uint round = 0; round < (COLLAPSED ? 1 : ROUNDS); round++) {
        uint column = round * STRIDE + member * WIDTH;
        if (row >= count || column >= (COLLAPSED ? 1 : LENGTH)) continue;
        evaluate(start + column, vec4(0), STEPS, RESULT);
        write_results(COLLAPSED ? 1 : WIDTH);
    }
}
