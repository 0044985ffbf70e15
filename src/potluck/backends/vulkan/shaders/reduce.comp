// Runs a program that holds one or two reductions over `count` rows: sums, norms, softmax, pooling.
// Each reduction is a pass over the row, and a last pass writes the row, or its single value.
// With a PART, workgroups divide each row, and write a value for each part in place of running the rest.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "memory.glsl"
#include "program.glsl"
#include "team.glsl"

SIZE(uint, LENGTH, 210);
SIZE(uint, MEMBER_BITS, 211);  // A row has 2 to this power of threads.
layout(constant_id = 212) const uint SPACING = 1;  // Above 1, neighbouring threads take neighbouring rows.
layout(constant_id = 213) const bool COLLAPSED = false;  // One value a row.
layout(constant_id = 214) const uint PASSES = 1;
layout(constant_id = 215) const uint FIRST_OP = OP_ADD;  // How each pass combines, and whether integers.
layout(constant_id = 216) const uint SECOND_OP = OP_ADD;
layout(constant_id = 217) const bool FIRST_WHOLE = false;
layout(constant_id = 218) const bool SECOND_WHOLE = false;
layout(constant_id = 219) const uint PART = 0;  // Elements to a part, or 0 for whole rows.
SIZE(uint, PARTS, 220);

Number identity(uint op) {
    if (op == OP_MAX) return Number(-INFINITY, 1l << 63);
    if (op == OP_MIN) return Number(INFINITY, ~(1l << 63));
    return op == OP_MUL ? Number(1, 1) : Number(0, 0);
}

// Each is filled as `finish_narrow` or `finish_wide` is, and hands its values to its pass's function below.
void first_pass_narrow(const uint index) {}
void first_pass_wide(const uint index) {}
void second_pass_narrow(const uint index) {}
void second_pass_wide(const uint index) {}

Number total;
void first_pass_add(const Number x) { total = combine(FIRST_OP, total, x); }
void second_pass_add(const Number x) { total = combine(SECOND_OP, total, x); }

// Whole rounds have no test, so that a driver can issue several rounds' loads together.
#define ROUNDS(function, width) { \
    uint rounds = length / width >> MEMBER_BITS, stride = members * width, own = start + member * width; \
    for (uint round = 0; round < rounds; round++) function(own + round * stride); \
    if (member * width < length - rounds * stride) function(own + rounds * stride); \
}
#define ALONG_ROW(pass) if (WIDTH == 4) ROUNDS(pass##_wide, 4) else ROUNDS(pass##_narrow, 1)

void main() {
    if (group_index() >= groups) return;
    uint members = 1u << MEMBER_BITS, thread = thread_index(), member = thread / SPACING & members - 1;
    uint group = group_index() / PARTS, part = group_index() % PARTS;
    uint row = group * (THREADS >> MEMBER_BITS) + (thread / SPACING >> MEMBER_BITS) * SPACING + thread % SPACING;
    uint start = min(row, count - 1) * LENGTH + part * PART, length = LENGTH;
    if (PART != 0) length = !VARIES(LENGTH_CODE) && PARTS * PART == LENGTH ? PART : min(PART, LENGTH - min(part * PART, LENGTH));

    total = identity(FIRST_OP);
    ALONG_ROW(first_pass)
    reduced[0] = team_combine(FIRST_OP, FIRST_WHOLE, total, members, SPACING);
    if (PASSES == 2) {
        total = identity(SECOND_OP);
        ALONG_ROW(second_pass)
        reduced[1] = team_combine(SECOND_OP, SECOND_WHOLE, total, members, SPACING);
    }

    if (row >= count || (COLLAPSED && member != 0)) return;
    if (PART != 0) write_one(FIRST_WHOLE ? I64 : F32, row * PARTS + part, reduced[0]);
    else if (COLLAPSED) finish_narrow(start, vec4(0));
    else {
        uint steps = WIDTH == 4 ? length / 4 : length;
        for (uint round = 0; round < steps + members - 1 >> MEMBER_BITS; round++)
            if (round * members + member < steps) finish(start + (round * members + member) * WIDTH);
    }
}
