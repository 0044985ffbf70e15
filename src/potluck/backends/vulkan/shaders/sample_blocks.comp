// The first half of `sample`: the summary of each block, by a team of threads within one subgroup.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "memory.glsl"
#include "sampling.glsl"

Number combine(uint op, Number a, Number b) { return Number(0.0, int64_t(max(uint64_t(a.n), uint64_t(b.n)))); }

#include "team.glsl"

layout(constant_id = 214) const uint MEMBERS = 32;

uint64_t highest(uint64_t rank) { return uint64_t(team_combine(OP_MAX, true, Number(0.0, int64_t(rank)), MEMBERS, 1).n); }

void main() {
    if (group_index() >= groups) return;
    uint teams = THREADS / MEMBERS, groups_a_row = (BLOCKS + teams - 1) / teams;
    row = group_index() / groups_a_row;
    uint block = group_index() % groups_a_row * teams + thread_index() / MEMBERS, member = thread_index() % MEMBERS;
    uint start = block * SPAN + 4 * member;
    float temperature = setting(0);
    int64_t key = seed();

    uint64_t rank = 0;
    for (uint i = 0; i < SPAN; i += 4 * MEMBERS) {
        vec4 scores = scores_from(start + i);
        scores = mix(scores, vec4(INFINITY), isnan(scores));
        [[unroll]] for (uint j = 0; j < 4; j++) rank = max(rank, ranked(scores[j], start + i + j));
    }
    rank = highest(rank);
    Summary summary = Summary(value_in(rank), token_in(rank), 0.0, 0.0);

    if (temperature > 0.0) {
        rank = 0;
        for (uint i = 0; i < SPAN; i += 4 * MEMBERS) {
            vec4 scores = scores_from(start + i);
            [[unroll]] for (uint j = 0; j < 4; j++) {
                uint token = start + i + j;
                rank = max(rank, ranked((scores[j] - summary.peak) * inverse_of(temperature) + gumbel(key, token), token));
            }
        }
        uint winner = min(token_in(highest(rank)), VOCABULARY - 1);
        summary.score = score_of(winner);
        summary.noise = gumbel(key, winner);
    }
    if (member == 0 && block < BLOCKS) Summaries(address[OUTPUT]).blocks[row * BLOCKS + block] = summary;
}
