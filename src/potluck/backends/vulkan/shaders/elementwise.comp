// Runs a program on `count` elements.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "memory.glsl"
#include "program.glsl"

void main() {
    uint index = (group_index() * THREADS + gl_LocalInvocationIndex) * WIDTH;
    if (index < count) finish(index, vec4(0));
}
