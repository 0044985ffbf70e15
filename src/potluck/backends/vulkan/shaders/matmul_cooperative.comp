// The product of matmul_cooperative.glsl on matrix units for fp16. It takes bf16 operands too, by scaling them.
#version 450
#extension GL_GOOGLE_include_directive : require
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#define Element float16_t
#define ELEMENT F16
#include "matmul_cooperative.glsl"
