// Attention for one query, in ROWS heads that share their keys, so that each key is read once.
//
// The span is divided into parts as the shader runs, a workgroup to each. A workgroup whose part is empty
// leaves at once. If there are several parts, the last workgroup to finish combines them, in a fixed order.
// Within a workgroup, a team of LANES threads lies across the depth, and has its own keys and running softmax.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "memory.glsl"
#include "program.glsl"
#include "attention.glsl"

layout(constant_id = 230) const uint ROWS = 1;
layout(constant_id = 231) const uint LANES = 1;  // A power of two, up to SUBGROUP.
layout(constant_id = 232) const uint LOADS = 1;  // Keys that a team has in flight.
layout(constant_id = 233) const uint WHOLE = 1;  // The longest span that is not divided.
SIZE(uint, PARTS, 234);  // At most.
// A short span leaves most parts' workgroups idle. It ends sooner if they take one head each instead.
layout(constant_id = 235) const bool BY_HEAD = false;
OPERAND(PARTIAL, 360)  // For each head and part: the sums, and then their maximum score and total weight.
OPERAND(FINISHED, 370)  // For each head, how many parts are. It starts at 0.

layout(buffer_reference, std430, buffer_reference_align = 16) coherent buffer Quads { vec4 quads[]; };
layout(buffer_reference, std430, buffer_reference_align = 4) coherent buffer Counter { uint value; };

const uint TEAMS = THREADS / LANES, SUBGROUPS = THREADS / SUBGROUP, STEP = TEAMS * LOADS;
const uint BUNDLES = (SHARING + ROWS - 1) / ROWS, QUADS = WORD / 4, VALUE_QUADS = (VALUE_DEPTH + 3) / 4;
// A thread holds these many words of a key and of a value, which lie LANES apart.
const uint KEY_WORDS = (DEPTH + WORD * LANES - 1) / (WORD * LANES);
const uint VALUE_WORDS = (VALUE_DEPTH + WORD * LANES - 1) / (WORD * LANES);
const uint KEY_HELD = KEY_WORDS * QUADS, VALUE_HELD = VALUE_WORDS * QUADS;

shared vec4 subgroup_sums[SUBGROUPS * ROWS * VALUE_QUADS];
shared vec2 subgroup_weights[SUBGROUPS * ROWS];  // The maximum score and the total weight.
shared uint finished;

uint head, first_row, lane, team;
vec4 queries[ROWS * KEY_HELD], sums[ROWS * VALUE_HELD];
float highest[ROWS], totals[ROWS];

// Rows past the last repeat it.
uint query_head(uint r) { return head * SHARING + min(first_row + r, SHARING - 1); }
uint quad_at(uint held) { return (held / QUADS * LANES + lane) * QUADS + held % QUADS; }
Quads partial(uint r, uint part) { return Quads(AT(PARTIAL, query_head(r), part, 0)); }

void clear(const uint rows) {
    [[unroll]] for (uint r = 0; r < rows; r++) highest[r] = LOWEST, totals[r] = 0.0;
    [[unroll]] for (uint i = 0; i < rows * VALUE_HELD; i++) sums[i] = vec4(0);
}

void raise(uint r, float score) {
    float best = max(highest[r], score), shrink = exp(highest[r] - best);
    highest[r] = best, totals[r] *= shrink;
    [[unroll]] for (uint i = 0; i < VALUE_HELD; i++) sums[r * VALUE_HELD + i] *= shrink;
}

void load_queries(const uint rows) {
    [[unroll]] for (uint i = 0; i < rows * KEY_HELD; i++) {
        uint column = quad_at(i % KEY_HELD) * 4;
        uint64_t at = AT(QUERY, query_head(i / KEY_HELD), 0, column);
        queries[i] = vec4(0);
        if (column < DEPTH)
            queries[i] = QUERY_WIDE ? load_float4(at, QUERY_TYPE, 0) : gather_float4(at, QUERY_TYPE, 0, QUERY_COLUMN, DEPTH - column);
    }
}

// Takes in STEP keys. Those from `end` on repeat the last one, with no weight.
void attend(const uint rows, uint first, uint end) {
    uint slots[LOADS];
    float scores[LOADS * ROWS];
    bool needed[LOADS], any_needed = false;
    [[unroll]] for (uint i = 0; i < LOADS; i++) {
        uint key = first + i * TEAMS + team;
        slots[i] = page_of(min(key, end - 1));
        needed[i] = false;
        [[unroll]] for (uint r = 0; r < rows; r++) {
            float bias = bias_of(query_head(r), 0, min(key, end - 1));
            scores[i * rows + r] = key < end ? bias : -INFINITY;
            needed[i] = needed[i] || scores[i * rows + r] != -INFINITY;
        }
        any_needed = any_needed || needed[i];
    }
    if (!subgroupAny(any_needed)) return;
    [[unroll]] for (uint i = 0; i < LOADS; i++) slots[i] = slot_of(min(first + i * TEAMS + team, end - 1), slots[i]);

    uvec4 keys[LOADS * KEY_WORDS], values[LOADS * VALUE_WORDS];
    [[unroll]] for (uint i = 0; i < LOADS * KEY_WORDS; i++) {
        uint word = i % KEY_WORDS * LANES + lane;
        keys[i] = word * WORD < DEPTH ? LOAD_WORD(KEY, head, slots[i / KEY_WORDS], word, DEPTH) : uvec4(0);
    }
    [[unroll]] for (uint i = 0; i < LOADS * VALUE_WORDS; i++) {
        uint word = min(i % VALUE_WORDS * LANES + lane, (VALUE_DEPTH - 1) / WORD);
        values[i] = LOAD_WORD(VALUE, head, slots[i / VALUE_WORDS], word, VALUE_DEPTH);
    }

    [[unroll]] for (uint i = 0; i < LOADS * rows; i++) {
        float score = 0.0;
        [[unroll]] for (uint j = 0; j < KEY_HELD; j++) {
            vec4 q = queries[i % rows * KEY_HELD + j], k = quad_of(keys[i / rows * KEY_WORDS + j / QUADS], KEY_TYPE, j % QUADS);
            score = fma(q.x, k.x, fma(q.y, k.y, fma(q.z, k.z, fma(q.w, k.w, score))));
        }
        [[unroll]] for (uint level = 0; level < 7; level++)
            if (1u << level < LANES) score += subgroupShuffleXor(score, 1u << level);
        score = SOFTCAP == 0.0 ? score * SCALE : SOFTCAP * hyperbolic_tangent(score * (SCALE / SOFTCAP));
        scores[i] = scores[i] == -INFINITY ? -INFINITY : scores[i] + score;
    }
    [[unroll]] for (uint r = 0; r < rows; r++) {
        float best = scores[r];
        [[unroll]] for (uint i = 1; i < LOADS; i++) best = max(best, scores[i * rows + r]);
        raise(r, best);
    }
    [[unroll]] for (uint i = 0; i < LOADS * rows; i++) {
        uint r = i % rows;
        float weight = exp(scores[i] - highest[r]);
        totals[r] += weight;
        [[unroll]] for (uint j = 0; j < VALUE_HELD; j++) {
            uvec4 bits = HAS(MASK) && !needed[i / rows] ? uvec4(0) : values[i / rows * VALUE_WORDS + j / QUADS];
            sums[r * VALUE_HELD + j] = fma(vec4(weight), quad_of(bits, VALUE_TYPE, j % QUADS), sums[r * VALUE_HELD + j]);
        }
    }
}

void take_part(uint part) {
    vec2 weights[ROWS];
    vec4 given[ROWS * VALUE_HELD];
    [[unroll]] for (uint r = 0; r < ROWS; r++) weights[r] = partial(r, part).quads[VALUE_QUADS].xy;
    [[unroll]] for (uint i = 0; i < ROWS * VALUE_HELD; i++)
        given[i] = partial(i / VALUE_HELD, part).quads[min(quad_at(i % VALUE_HELD), VALUE_QUADS - 1)];
    [[unroll]] for (uint r = 0; r < ROWS; r++) {
        raise(r, weights[r].x);
        float factor = exp(weights[r].x - highest[r]);
        totals[r] += factor * weights[r].y;
        [[unroll]] for (uint i = r * VALUE_HELD; i < (r + 1) * VALUE_HELD; i++) sums[i] += factor * given[i];
    }
}

// Adds up the teams of each subgroup, and leaves that in shared memory.
void share(const uint rows) {
    [[unroll]] for (uint r = 0; r < rows; r++) {
        float best = highest[r];
        [[unroll]] for (uint level = 0; level < 7; level++)
            if (within(1u << level, uvec2(LANES, SUBGROUP))) best = max(best, subgroupShuffleXor(best, 1u << level));
        raise(r, best);
        [[unroll]] for (uint level = 0; level < 7; level++) {
            if (!within(1u << level, uvec2(LANES, SUBGROUP))) continue;
            totals[r] += subgroupShuffleXor(totals[r], 1u << level);
            [[unroll]] for (uint i = 0; i < VALUE_HELD; i++)
                sums[r * VALUE_HELD + i] += subgroupShuffleXor(sums[r * VALUE_HELD + i], 1u << level);
        }
    }
    [[unroll]] for (uint r = 0; r < rows; r++) {
        uint line = gl_SubgroupID * rows + r;
        if (gl_SubgroupInvocationID == 0) subgroup_weights[line] = vec2(highest[r], totals[r]);
        [[unroll]] for (uint i = 0; i < VALUE_HELD; i++)
            if (gl_SubgroupInvocationID < LANES && quad_at(i) < VALUE_QUADS)
                subgroup_sums[line * VALUE_QUADS + quad_at(i)] = sums[r * VALUE_HELD + i];
    }
    barrier();
}

// Adds up the subgroups, as the result if that is `all` of it, or else as one part.
void write(const uint rows, uint part, bool all) {
    for (uint i = thread_index(); i < min(rows, SHARING - first_row) * VALUE_QUADS; i += THREADS) {
        uint r = i / VALUE_QUADS, quad = i % VALUE_QUADS;
        float best = LOWEST, total = 0.0;
        vec4 sum = vec4(0);
        [[unroll]] for (uint s = 0; s < SUBGROUPS; s++) best = max(best, subgroup_weights[s * rows + r].x);
        [[unroll]] for (uint s = 0; s < SUBGROUPS; s++) {
            vec2 weights = subgroup_weights[s * rows + r];
            float factor = exp(weights.x - best);
            total += factor * weights.y, sum += factor * subgroup_sums[s * rows * VALUE_QUADS + i];
        }
        if (all) {
            uint index = (batch * HEADS * SHARING + query_head(r)) * VALUE_DEPTH + quad * 4;
            finish4(index, total == 0.0 ? vec4(0) : sum / total, VALUE_DEPTH - quad * 4, WIDTH);
        } else {
            partial(r, part).quads[quad] = sum;
            if (quad == 0) partial(r, part).quads[VALUE_QUADS] = vec4(best, total, 0, 0);
        }
    }
}

// Whether every other part has been written.
bool is_last(uint parts) {
    memoryBarrierBuffer();
    barrier();
    if (thread_index() == 0) {
        finished = atomicAdd(Counter(AT(FINISHED, query_head(0), 0, 0)).value, 1) + 1;
        memoryBarrierBuffer();
    }
    barrier();
    return finished == parts;
}

// `count` is the workgroups of one part.
void main() {
    if (group_index() >= groups) return;
    uint part = group_index() / count, unit = group_index() % count;
    first_row = unit % BUNDLES * ROWS, head = unit / BUNDLES % HEADS, batch = unit / BUNDLES / HEADS;
    lane = thread_index() % LANES, team = thread_index() / LANES;
    uvec2 span = span_of(0);
    uint seen = max(span.y, span.x) - span.x;

    if (BY_HEAD && seen <= WHOLE && PARTS >= 2 * ROWS) {
        first_row += part;
        if (part >= ROWS || first_row >= SHARING) return;
        load_queries(1);
        clear(1);
        [[dont_unroll]] for (uint first = span.x; first < span.y; first += STEP) attend(1, first, span.y);
        share(1);
        write(1, 0, true);
        return;
    }

    uint each = seen <= WHOLE ? WHOLE : (seen + STEP * PARTS - 1) / (STEP * PARTS) * STEP;
    uint parts = HAS(PARTIAL) ? max((seen + each - 1) / each, 1) : 1;
    if (part >= parts) return;
    load_queries(ROWS);
    clear(ROWS);
    uint start = span.x + part * each, end = min(start + each, span.y);
    [[dont_unroll]] for (uint first = start; first < end; first += STEP) attend(ROWS, first, end);
    [[dont_unroll]] for (bool all = parts == 1; ; all = true) {
        share(ROWS);
        write(ROWS, part, all);
        if (all || !is_last(parts)) break;
        clear(ROWS);
        for (uint other = team; other < parts; other += TEAMS) take_part(other);
    }
}
