// What the optimizer's shaders share: the table of tensors of optim/kernels/vulkan.py, in tiles of blocks.
// Every tensor is followed by room up to a whole block, so only extremes and sums need mind its end.

layout(constant_id = 210) const uint TILE = 2048;  // Elements to a workgroup.
layout(constant_id = 211) const uint TYPE = F32;  // Of parameters and gradients.

struct Row {
    uint64_t param, grad, first, second;
    uint count, first_tile, salt, rule, is_fp32, unused;
};
layout(buffer_reference, std430, buffer_reference_align = 8) readonly buffer Rows { Row rows[]; };
layout(buffer_reference, std430, buffer_reference_align = 4) buffer Words { uint words[]; };
layout(buffer_reference, std430, buffer_reference_align = 4) buffer Floats { float floats[]; };

// Places in the table of addresses.
const uint ROWS = 0, OWNERS = 1, RULES = 2, SUMS = 3, FACTOR = 4;

Row own_row() { return Rows(address[ROWS]).rows[Words(address[OWNERS]).words[group_index()]]; }
