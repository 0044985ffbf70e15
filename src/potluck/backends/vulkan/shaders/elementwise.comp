// Runs a program on `count` elements.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "memory.glsl"
#include "program.glsl"

// Where an input is transposed, the last two axes go by squares, so that a workgroup uses all that it reads.
layout(constant_id = 210) const bool TILED = false;
SIZE(uint, ROWS, 211);
SIZE(uint, COLUMNS, 212);
const uint SIDE = 32;

void main() {
    uint index = (group_index() * THREADS + gl_LocalInvocationIndex) * WIDTH;
    if (TILED) {
        uint tile = index / (SIDE * SIDE), across = (COLUMNS + SIDE - 1) / SIDE, down = (ROWS + SIDE - 1) / SIDE;
        uint row = tile / across % down * SIDE + index / SIDE % SIDE, column = tile % across * SIDE + index % SIDE;
        if (group_index() >= groups || row >= ROWS || column >= COLUMNS) return;
        index = (tile / across / down * ROWS + row) * COLUMNS + column;
    }
    if (index < count) finish(index);
}
