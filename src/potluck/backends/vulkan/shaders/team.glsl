// Threads that combine their values, whatever the size of the device's subgroups.

#extension GL_KHR_shader_subgroup_basic : require
#extension GL_KHR_shader_subgroup_shuffle : require

layout(constant_id = 202) const uint SUBGROUP = 32;

shared uvec2 team_partials[THREADS];

// Numbered so that neighbours share a subgroup, which gl_LocalInvocationIndex does not promise.
uint thread_index() { return gl_SubgroupID * SUBGROUP + gl_SubgroupInvocationID; }

uvec2 team_pack(bool whole, Number x) { return whole ? unpackUint2x32(uint64_t(x.n)) : uvec2(floatBitsToUint(x.f), 0); }
Number team_unpack(uvec2 bits) { return Number(uintBitsToFloat(bits.x), int64_t(packUint2x32(bits))); }

// Combines x over a team of `members` threads that are `spacing` apart, and gives each the same result.
// Both are powers of two, and every thread of the workgroup must call this.
Number team_combine(uint op, bool whole, Number x, uint members, uint spacing) {
    uint span = members * spacing;
    [[unroll]] for (uint level = 0; level < 7; level++) {
        uint distance = 1u << level;
        if (distance >= spacing && distance < min(span, SUBGROUP))
            x = combine(op, x, team_unpack(subgroupShuffleXor(team_pack(whole, x), distance)));
    }
    if (span <= SUBGROUP || members == 1) return x;
    uint thread = thread_index(), step = max(spacing, SUBGROUP), first = (thread & ~(span - 1)) + thread % spacing;
    barrier();
    team_partials[thread] = team_pack(whole, x);
    barrier();
    x = team_unpack(team_partials[first]);
    for (uint i = 1; i < span / step; i++) x = combine(op, x, team_unpack(team_partials[first + i * step]));
    return x;
}

float team_sum(float x, uint members, uint spacing) { return team_combine(OP_ADD, false, Number(x, 0), members, spacing).f; }
