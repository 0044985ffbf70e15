// Tiled attention for 16-bit operands, on a device's matrix units.
#version 450
#extension GL_GOOGLE_include_directive : require
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#pragma use_vulkan_memory_model
#include "attention_tiles.glsl"
#include "attention_matrices.glsl"
#include "attention_passes.glsl"
