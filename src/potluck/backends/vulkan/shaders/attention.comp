// Tiled attention in fp32 arithmetic, for any device and any operands.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "attention_tiles.glsl"
#include "attention_lanes.glsl"
#include "attention_passes.glsl"
