// The product of matmul_cooperative.glsl on matrix units for bf16.
// It is a module of its own because a driver without that type may refuse one that so much as names it.
#version 450
#extension GL_GOOGLE_include_directive : require
#extension GL_EXT_bfloat16 : require
#define Element bfloat16_t
#define ELEMENT BF16
#include "matmul_cooperative.glsl"
