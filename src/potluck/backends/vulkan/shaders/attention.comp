// softmax(Q K^T * SCALE + mask) V for ROWS queries of one head, without storing the scores.
// Keys come THREADS at a time, one to a thread, and the softmax is rescaled as its maximum grows.
// Masked keys are not read, so a mostly empty cache costs little. A row with no key gives zeros.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "memory.glsl"
#include "program.glsl"
#include "team.glsl"

layout(constant_id = 210) const uint HEADS = 1;
SIZE(uint, KEYS, 211);
layout(constant_id = 212) const uint DEPTH = 4;
layout(constant_id = 213) const uint VALUE_DEPTH = 4;
layout(constant_id = 214) const uint ROWS = 1;
layout(constant_id = 215) const uint LANES = 1;  // Threads across a value: a power of two, VALUE_DEPTH / 4 or more.
layout(constant_id = 216) const float SCALE = 1.0;
layout(constant_id = 217) const bool CAUSAL = false;
layout(constant_id = 218) const bool MASKED = false;
layout(constant_id = 260) const uint KEY_LOADS = 1;  // In flight in each thread. Divides a key's quads.
layout(constant_id = 261) const uint VALUE_LOADS = 1;  // A power of two, up to LANES.

// SHARING is the number of query heads that read one head of the operand.
#define OPERAND(X, id) \
    layout(constant_id = id) const uint X##_TYPE = F32; \
    SIZE(int, X##_BATCH, id + 1); \
    SIZE(int, X##_HEAD, id + 2); \
    SIZE(int, X##_ROW, id + 3); \
    SIZE(int, X##_COLUMN, id + 4); \
    layout(constant_id = id + 5) const uint X##_SHARING = 1; \
    layout(constant_id = id + 6) const bool X##_WIDE = false;
OPERAND(Q, 220)
OPERAND(K, 230)
OPERAND(V, 240)
OPERAND(M, 250)
#define BASE(X, i) element(address[OPERANDS + i], X##_TYPE, int(batch) * X##_BATCH + int(head / X##_SHARING) * X##_HEAD)
#define LOAD4(X, base, row, quad, depth) (X##_WIDE ? load_float4(base, X##_TYPE, int(row) * X##_ROW + int(quad) * 4) \
    : gather_float4(base, X##_TYPE, int(row) * X##_ROW + int(quad) * 4 * X##_COLUMN, X##_COLUMN, depth - (quad) * 4))

const uint QUADS = (DEPTH + 3) / 4, VALUE_QUADS = (VALUE_DEPTH + 3) / 4, TEAMS = THREADS / LANES;
const uint SUBGROUPS = THREADS / SUBGROUP;

shared vec4 queries[ROWS * QUADS];
shared float weights[THREADS * ROWS];
shared float maxima[SUBGROUPS * ROWS];
shared vec4 partial_sums[THREADS];
shared float partial_totals[TEAMS];
shared uint key_end;  // Past the last key so far that some row attends to.

float mask_bias(uint64_t mask, uint row, uint key) {
    if (key >= KEYS || (CAUSAL && key > row)) return -INFINITY;
    if (!MASKED) return 0.0;
    int offset = int(row) * M_ROW + int(key) * M_COLUMN;
    if (M_TYPE == U8) return uint(Byte(element(mask, U8, offset)).value) != 0 ? 0.0 : -INFINITY;
    return load_float(mask, M_TYPE, offset);
}

void main() {
    if (group_index() >= groups) return;
    uint blocks = (count + ROWS - 1) / ROWS, first_row = group_index() % blocks * ROWS;
    uint head = group_index() / blocks % HEADS, batch = group_index() / blocks / HEADS;
    uint64_t q = BASE(Q, 0), k = BASE(K, 1), v = BASE(V, 2), mask = BASE(M, 3);
    uint thread = thread_index(), lane = thread % LANES, team = thread / LANES;

    for (uint i = thread; i < ROWS * QUADS; i += THREADS)
        queries[i] = SCALE * LOAD4(Q, q, min(first_row + i / QUADS, count - 1), i % QUADS, DEPTH);
    if (thread == 0) key_end = 0;

    vec4 sums[ROWS];
    float totals[ROWS], highest[ROWS], scores[ROWS];
    [[unroll]] for (uint r = 0; r < ROWS; r++) sums[r] = vec4(0), totals[r] = 0.0, highest[r] = -INFINITY;

    uint visible = CAUSAL ? min(KEYS, first_row + ROWS) : KEYS;
    [[dont_unroll]] for (uint first_key = 0; first_key < visible; first_key += THREADS) {
        uint key = first_key + thread;
        bool needed = false;
        [[unroll]] for (uint r = 0; r < ROWS; r++) {
            scores[r] = mask_bias(mask, min(first_row + r, count - 1), key);
            needed = needed || scores[r] != -INFINITY;
        }
        barrier();
        if (needed) {
            atomicMax(key_end, key + 1);
            float dots[ROWS];
            [[unroll]] for (uint r = 0; r < ROWS; r++) dots[r] = 0.0;
            [[dont_unroll]] for (uint first = 0; first < QUADS; first += KEY_LOADS) {
                [[unroll]] for (uint i = 0; i < KEY_LOADS; i++) {
                    vec4 part = LOAD4(K, k, key, first + i, DEPTH);
                    [[unroll]] for (uint r = 0; r < ROWS; r++) {
                        vec4 query = queries[r * QUADS + first + i];
                        dots[r] = fma(query.x, part.x, fma(query.y, part.y, fma(query.z, part.z, fma(query.w, part.w, dots[r]))));
                    }
                }
            }
            [[unroll]] for (uint r = 0; r < ROWS; r++) scores[r] += dots[r];
        }
        [[unroll]] for (uint r = 0; r < ROWS; r++) {
            float best = team_combine(OP_MAX, false, Number(scores[r], 0), SUBGROUP, 1).f;
            if (gl_SubgroupInvocationID == 0) maxima[gl_SubgroupID * ROWS + r] = best;
        }
        barrier();
        uint keys = max(key_end, first_key) - first_key;
        [[unroll]] for (uint r = 0; r < ROWS; r++) {
            float best = highest[r];
            for (uint i = 0; i < SUBGROUPS; i++) best = max(best, maxima[i * ROWS + r]);
            float shrink = highest[r] == -INFINITY ? 0.0 : exponential(highest[r] - best);
            sums[r] *= shrink, totals[r] *= shrink, highest[r] = best;
            weights[r * THREADS + thread] = scores[r] == -INFINITY ? 0.0 : exponential(scores[r] - best);
        }
        barrier();
        // Past `keys` the weights are 0, and the last value repeats.
        for (uint first = team * VALUE_LOADS; first < keys; first += TEAMS * VALUE_LOADS) {
            [[unroll]] for (uint i = 0; i < VALUE_LOADS; i++) {
                vec4 part = LOAD4(V, v, first_key + min(first + i, keys - 1), min(lane, VALUE_QUADS - 1), VALUE_DEPTH);
                [[unroll]] for (uint r = 0; r < ROWS; r++) {
                    float weight = weights[r * THREADS + first + i];
                    sums[r] = fma(vec4(weight), part, sums[r]), totals[r] += weight;
                }
            }
        }
    }

    // Team r adds up row r. Rows shift through sums[0], since many unrolled barriers stall a compiler.
    vec4 sum = vec4(0);
    float total = 0.0;
    [[dont_unroll]] for (uint r = 0; r < ROWS; r++) {
        barrier();
        partial_sums[thread] = sums[0];
        if (lane == 0) partial_totals[team] = totals[0];
        [[unroll]] for (uint i = 1; i < ROWS; i++) sums[i - 1] = sums[i], totals[i - 1] = totals[i];
        barrier();
        if (team == r)
            for (uint i = 0; i < TEAMS; i++) sum += partial_sums[i * LANES + lane], total += partial_totals[i];
    }
    if (team < ROWS && first_row + team < count && lane < VALUE_QUADS) {
        uint index = ((batch * HEADS + head) * count + first_row + team) * VALUE_DEPTH + lane * 4;
        finish4(index, total == 0.0 ? vec4(0) : sum / total, VALUE_DEPTH - lane * 4, WIDTH);
    }
}
