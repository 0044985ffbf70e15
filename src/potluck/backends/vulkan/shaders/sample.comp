// The second half of `sample`: a workgroup picks a row's token, and reads only the blocks that can matter.
// ir/sampling.py explains the method. Every sum is of whole numbers, so its order changes nothing.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "memory.glsl"
#include "sampling.glsl"

layout(constant_id = 214) const uint MOST_BLOCKS = 2048;

const float LOWEST = -3.402823466e38;
const uint MOST_HALVINGS = 320;  // More than it takes to get from the range of floats to their least step.

shared uint list[MOST_BLOCKS];
shared uint list_length;

uint thread, listed;
int64_t key;
float temperature, best;
float least, refused, least_scaled;  // What is known of the scores that the filters keep.

bool allowed(float score) { return score >= least && score > refused && scaled(score, best, temperature) >= least_scaled; }

Summary summary_of(uint block) { return Summaries(address[OPERANDS + 3]).blocks[row * BLOCKS + block]; }

// Combines x over the workgroup.
Number overall(uint op, bool whole, Number x) {
    x = team_combine(op, whole, x, SUBGROUP, 1);
    barrier();
    if (gl_SubgroupInvocationID == 0) team_partials[gl_SubgroupID] = team_pack(whole, x);
    barrier();
    x = Number(op == OP_ADD ? 0.0 : op == OP_MAX ? -INFINITY : INFINITY, 0l);
    for (uint i = gl_SubgroupInvocationID; i < THREADS / SUBGROUP; i += SUBGROUP) x = combine(op, x, team_unpack(team_partials[i]));
    return team_combine(op, whole, x, SUBGROUP, 1);
}

float overall(uint op, float x) { return overall(op, false, Number(x, 0l)).f; }
uint64_t overall(uint op, uint64_t n) { return uint64_t(overall(op, true, Number(0.0, int64_t(n))).n); }

// The score of a block's winner, after scaling and noise. No token of the block has more.
float bound(Summary summary) { return scaled(summary.score, best, temperature) + summary.noise; }

// Lists the blocks that hold a score from `least` up. Given a `leader`, only those that could match it.
void list_blocks(float leader) {
    barrier();
    if (thread == 0) list_length = 0;
    barrier();
    for (uint block = thread; block < BLOCKS; block += THREADS) {
        Summary summary = summary_of(block);
        bool matches = leader == -INFINITY || (allowed(summary.peak) && bound(summary) >= leader);
        if (summary.peak >= least && matches) list[atomicAdd(list_length, 1)] = block;
    }
    barrier();
    listed = list_length;
}

// The token at a place in the listed blocks.
uint token_at(uint place) { return list[place / SPAN] * SPAN + place % SPAN; }

// A number that at least k of the blocks' peaks reach, and about 2 k at most. Or else, the k-th highest listed score.
float bisect(float k, const bool of_peaks) {
    float low = least, high = best;
    [[dont_unroll]] for (uint halving = 0; halving < MOST_HALVINGS && low < high; halving++) {
        float middle = 0.5 * low + 0.5 * high, reached = 0.0, above = INFINITY, below = LOWEST;
        if (!(middle > low && middle < high)) middle = high;
        for (uint i = thread; i < (of_peaks ? BLOCKS : listed * (SPAN / 4)); i += THREADS) {
            vec4 scores = of_peaks ? vec4(summary_of(i).peak) : scores_from(token_at(4 * i));
            [[unroll]] for (uint j = 0; j < (of_peaks ? 1 : 4); j++) {
                bool reaches = scores[j] >= middle;
                reached += reaches ? 1.0 : 0.0;
                above = reaches ? min(above, scores[j]) : above;
                below = reaches ? below : max(below, scores[j]);
            }
        }
        reached = overall(OP_ADD, reached);
        if (reached < k) {
            high = overall(OP_MAX, below);
        } else {
            low = overall(OP_MIN, above);
            if (reached <= (of_peaks ? 2.0 * k : k)) break;
        }
    }
    return low;
}

// The allowed token that is highest after scaling and noise.
uint draw() {
    float leader = LOWEST;
    for (uint block = thread; block < BLOCKS; block += THREADS) {
        Summary summary = summary_of(block);
        if (allowed(summary.score)) leader = max(leader, bound(summary));
    }
    list_blocks(overall(OP_MAX, leader) - 1e-3);  // A bound may round differently the second time.
    uint64_t rank = 0;
    for (uint place = 4 * thread; place < listed * SPAN; place += 4 * THREADS) {
        uint token = token_at(place);
        vec4 scores = scores_from(token);
        [[unroll]] for (uint j = 0; j < 4; j++)
            if (allowed(scores[j])) rank = max(rank, ranked(scaled(scores[j], best, temperature) + gumbel(key, token + j), token + j));
    }
    return min(token_in(overall(OP_MAX, rank)), VOCABULARY - 1);
}

// Whether the scores above this one hold less than `share` of the probability of all from `least` up.
bool within(float share, float score) {
    list_blocks(-INFINITY);
    uint64_t total = 0, above = 0;  // In units of 2^-36 of the best token's probability.
    for (uint place = 4 * thread; place < listed * SPAN; place += 4 * THREADS) {
        vec4 scores = scores_from(token_at(place)), masses;
        [[unroll]] for (uint j = 0; j < 4; j++)
            masses[j] = scores[j] >= least ? exp(max(scaled(scores[j], best, temperature), -80.0)) : 0.0;
        const vec4 UNITS = vec4(68719476736.0);
        total += uint64_t(dot(masses, UNITS));
        above += uint64_t(dot(mix(vec4(0.0), masses, greaterThan(scores, vec4(score))), UNITS));
    }
    return float(overall(OP_ADD, above)) < share * float(overall(OP_ADD, total));
}

uint sampled() {
    float top_k = floor(setting(1)), top_p = setting(2), min_p = setting(3);
    key = seed();
    least = LOWEST;
    refused = -INFINITY;
    least_scaled = min(logarithm(min_p, min_p - 1.0), 0.0);
    if (top_k > 0.0 && top_k < VOCABULARY) {
        if (top_k <= BLOCKS) least = bisect(top_k, true);
        list_blocks(-INFINITY);
        least = bisect(top_k, false);
    }
    uint token;
    [[dont_unroll]] for (uint tries = 0; tries < VOCABULARY; tries++) {
        token = draw();
        float score = score_of(token);
        if (top_p >= 1.0 || score == best || within(top_p, score)) break;
        refused = score;
    }
    return token;
}

void main() {
    row = group_index();
    if (row >= groups) return;
    thread = thread_index();
    temperature = setting(0);
    uint64_t rank = 0;
    for (uint block = thread; block < BLOCKS; block += THREADS) {
        Summary summary = summary_of(block);
        rank = max(rank, ranked(summary.peak, summary.first));
    }
    rank = overall(OP_MAX, rank);
    best = value_in(rank);
    uvec2 token = uvec2(token_in(rank), 0);
    if (isinf(best)) token = uvec2(-1);
    else if (temperature > 0.0) token.x = sampled();
    if (thread == 0) Word2(address[OUTPUT] + 8 * row).value = token;
}
