// Tiled attention for 16-bit operands, on a device that multiplies pairs of fp16 but has no matrix units.
#version 450
#extension GL_GOOGLE_include_directive : require
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#define PACKED
#include "attention_tiles.glsl"
#include "attention_lanes.glsl"
#include "attention_passes.glsl"
