// The second half of `sample`: a workgroup picks a row's token, and reads only the blocks that can matter.
// ir/sampling.py explains the method. Threads add up only integers, so their order changes nothing.
// They meet in shared memory, and seldom: with a whole workgroup on one processor, each meeting is costly.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "memory.glsl"
#include "sampling.glsl"

layout(constant_id = 214) const uint MOST_BLOCKS = 2048;

const float LOWEST = -3.402823466e38;

shared uint list[MOST_BLOCKS];
shared uint list_length;
shared uvec2 partials[THREADS], columns[16];
shared uint bins[256 + 16];  // A histogram, and then the sum of each 16 of its bins.

uint thread, listed;
int64_t key;
float best, coldness;  // The highest score, and 1 over the temperature.
float least, refused, least_scaled;  // What is known of the scores that the filters keep.

float scaled(float score) { return (score - best) * coldness; }

bool allowed(float score) { return all(bvec3(score >= least, score > refused, scaled(score) >= least_scaled)); }

Summary summary_of(uint block) { return Summaries(address[OPERANDS + 3]).blocks[row * BLOCKS + block]; }

uint64_t combine(const bool adds, uint64_t a, uvec2 b) { return adds ? a + packUint2x32(b) : max(a, packUint2x32(b)); }

// The sum or the highest of every thread's number.
uint64_t overall(const bool adds, uint64_t own) {
    partials[thread] = unpackUint2x32(own);
    barrier();
    if (thread < 16) {
        for (uint i = 1; i < THREADS / 16; i++) own = combine(adds, own, partials[16 * i + thread]);
        columns[thread] = unpackUint2x32(own);
    }
    barrier();
    uint64_t result = 0;
    [[unroll]] for (uint i = 0; i < 16; i++) result = combine(adds, result, columns[i]);
    return result;
}

// The score of a block's winner, after scaling and noise. No token of the block has more.
float bound(Summary summary) { return scaled(summary.score) + summary.noise; }

// Lists the blocks that hold a score from `least` up. Given a `leader`, only those that could match it.
void list_blocks(float leader) {
    barrier();
    if (thread == 0) list_length = 0;
    barrier();
    [[dont_unroll]] for (uint block = thread; block < BLOCKS; block += THREADS) {
        Summary summary = summary_of(block);
        bool matches = leader == -INFINITY || (allowed(summary.peak) && bound(summary) >= leader);
        if (summary.peak >= least && matches) list[atomicAdd(list_length, 1)] = block;
    }
    barrier();
    listed = list_length;
}

// Where the scores of one piece start, if each listed block is read in so many pieces.
uint token_at(uint piece, const uint pieces) { return list[piece / pieces] * SPAN + piece % pieces * 4; }

// 16 scores of one block. Which they are does not depend on the list's order.
mat4 piece_of_list(uint piece) {
    uint token = token_at(piece, SPAN / 16), gap = SPAN / 4;
    return mat4(scores_from(token), scores_from(token + gap), scores_from(token + 2 * gap), scores_from(token + 3 * gap));
}

// Counts a score, if its order is in the histogram's range.
void count_in(float score, uint low, uint range, int shift) {
    uint offset = order_of(score) - low;
    if (offset > range) return;
    atomicAdd(bins[offset >> shift], 1);
    atomicAdd(bins[256 + (offset >> shift >> 4)], 1);
}

// Which of 16 bins holds the k-th highest, or else the lowest bin. What the higher ones hold is taken from k.
uint bin_of(uint first, inout uint k) {
    uint bin = 15, above = 0, sum = 0;
    [[unroll]] for (uint i = 15; i > 0; i--) {
        sum += bins[first + i];
        bin = sum < k ? i - 1 : bin;
        above = sum < k ? sum : above;
    }
    k -= above;
    return bin;
}

// The k-th highest listed score. Or else a number that at least k of the blocks' peaks reach, and 2 k at most
// unless they tie. Each histogram narrows the range of orders to one of its bins.
float kth_highest(uint k, const bool of_peaks) {
    uint low = order_of(least), range = order_of(best) - low, wanted = k;
    [[dont_unroll]] while (range > 0) {
        int shift = max(findMSB(range) - 7, 0);
        barrier();
        [[dont_unroll]] for (uint i = thread; i < 256 + 16; i += THREADS) bins[i] = 0;
        barrier();
        if (of_peaks) {
            [[dont_unroll]] for (uint i = thread; i < BLOCKS; i += THREADS) count_in(summary_of(i).peak, low, range, shift);
        } else {
            [[dont_unroll]] for (uint i = thread; i < listed * (SPAN / 16); i += THREADS) {
                mat4 scores = piece_of_list(i);
                [[unroll]] for (uint j = 0; j < 16; j++) count_in(scores[j / 4][j % 4], low, range, shift);
            }
        }
        barrier();
        uint bin = 16 * bin_of(256, k);
        bin += bin_of(bin, k);
        low += bin << shift;
        range = min(range - (bin << shift), (1u << shift) - 1);
        if (of_peaks && bins[bin] <= wanted) break;
    }
    return value_of(low);
}

// The allowed token that is highest after scaling and noise.
uint draw() {
    float leader = LOWEST;
    [[dont_unroll]] for (uint block = thread; block < BLOCKS; block += THREADS) {
        Summary summary = summary_of(block);
        if (allowed(summary.score)) leader = max(leader, bound(summary));
    }
    list_blocks(value_in(overall(false, ranked(leader, 0))) - 1e-3);  // A bound may round otherwise next time.
    uint64_t rank = 0;
    [[dont_unroll]] for (uint i = thread; i < listed * (SPAN / 4); i += THREADS) {
        uint token = token_at(i, SPAN / 4);
        vec4 scores = scores_from(token);
        [[unroll]] for (uint j = 0; j < 4; j++)
            if (allowed(scores[j])) rank = max(rank, ranked(scaled(scores[j]) + gumbel(key, token + j), token + j));
    }
    return min(token_in(overall(false, rank)), VOCABULARY - 1);
}

// Whether the scores above this one hold less than `share` of the probability of all from `least` up.
bool within(float share, float score) {
    list_blocks(-INFINITY);
    uint64_t excess = 0;  // Theirs less that share, signed, in units of 2^-36 of the best token's probability.
    [[dont_unroll]] for (uint i = thread; i < listed * (SPAN / 16); i += THREADS) {
        mat4 scores = piece_of_list(i);
        float sum = 0.0;
        [[unroll]] for (uint j = 0; j < 16; j++) {
            float x = scores[j / 4][j % 4], weight = x > score ? 1.0 - share : -share;
            sum += exp(max(scaled(x), -80.0)) * (x >= least ? weight : 0.0);
        }
        excess += uint64_t(int64_t(sum * 68719476736.0));
    }
    return overall(true, excess) >> 63 != 0;
}

uint sampled() {
    float top_k = floor(setting(1)), top_p = setting(2), min_p = setting(3);
    key = seed();
    coldness = inverse_of(setting(0));
    least = LOWEST;
    refused = -INFINITY;
    least_scaled = min(logarithm(min_p, min_p - 1.0), 0.0);
    if (top_k > 0.0 && top_k < VOCABULARY) {
        if (top_k <= BLOCKS) least = kth_highest(uint(top_k), true);
        list_blocks(-INFINITY);
        least = kth_highest(uint(top_k), false);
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
    thread = gl_LocalInvocationIndex;
    float temperature = setting(0);
    uint64_t rank = 0;
    for (uint i = 0; i < (BLOCKS + THREADS - 1) / THREADS; i++) {
        Summary summary = summary_of(min(i * THREADS + thread, BLOCKS - 1));
        rank = max(rank, ranked(summary.peak, summary.first));
    }
    rank = overall(false, rank);
    best = value_in(rank);
    uvec2 token = uvec2(token_in(rank), 0);
    if (isinf(best)) token = uvec2(-1);
    else if (temperature > 0.0) token.x = sampled();
    if (thread == 0) Word2(address[OUTPUT] + 8 * row).value = token;
}
