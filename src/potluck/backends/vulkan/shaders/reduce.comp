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
layout(constant_id = 215) const uint FIRST_OP = OP_ADD;  // How each pass combines, and whether integers.
layout(constant_id = 216) const uint SECOND_OP = OP_ADD;
layout(constant_id = 217) const bool FIRST_WHOLE = false;
layout(constant_id = 218) const bool SECOND_WHOLE = false;

const uint STRIDE = MEMBERS * WIDTH;

Number identity(uint op) {
    if (op == OP_MAX) return Number(-INFINITY, 1l << 63);
    if (op == OP_MIN) return Number(INFINITY, ~(1l << 63));
    return op == OP_MUL ? Number(1, 1) : Number(0, 0);
}

// Each is filled as `finish` is, and hands WIDTH values to its own function below.
void first_pass(const uint index) {}
void second_pass(const uint index) {}

Number total;
void first_pass_add(const Number x) { total = combine(FIRST_OP, total, x); }
void second_pass_add(const Number x) { total = combine(SECOND_OP, total, x); }

// Whole rounds have no test, so that a driver can issue several rounds' loads together.
#define ALONG_ROW(statement) \
    for (uint round = 0; round < LENGTH / STRIDE; round++) { uint index = start + round * STRIDE; statement; } \
    if (member * WIDTH < LENGTH % STRIDE) { uint index = start + LENGTH / STRIDE * STRIDE; statement; }

void main() {
    if (group_index() >= groups) return;
    uint thread = thread_index(), member = thread / SPACING % MEMBERS;
    uint row = group_index() * (THREADS / MEMBERS) + thread / (SPACING * MEMBERS) * SPACING + thread % SPACING;
    uint start = min(row, count - 1) * LENGTH + member * WIDTH;

    total = identity(FIRST_OP);
    ALONG_ROW(first_pass(index))
    reduced[0] = team_combine(FIRST_OP, FIRST_WHOLE, total, MEMBERS, SPACING);
    if (PASSES == 2) {
        total = identity(SECOND_OP);
        ALONG_ROW(second_pass(index))
        reduced[1] = team_combine(SECOND_OP, SECOND_WHOLE, total, MEMBERS, SPACING);
    }

    if (row >= count) return;
    for (uint round = 0; round < (COLLAPSED ? 1 : (LENGTH + STRIDE - 1) / STRIDE); round++)
        if (round * STRIDE + member * WIDTH < (COLLAPSED ? 1 : LENGTH)) finish(start + round * STRIDE, vec4(0));
}
