// Attention and its gradients in tiles, with no score ever stored. This is what the variants share.
//
// A workgroup keeps OWN rows in registers, and streams other rows through shared memory, TILE at a time.
// The queries of all heads that share their keys count as rows of one matrix, query by query. A row has two
// sides: on side 0 a query or a key, and on side 1 the result's gradient or a value.
//
//   PASS        own rows  streamed  sums, for each own row
//   FORWARD     queries   keys      weights times values
//   OF_QUERIES  queries   keys      the scores' gradient times keys
//   OF_KEYS     keys      queries   the scores' gradient times queries
//   OF_VALUES   keys      queries   weights times the result's gradient
//
// So each output has one owner, and nothing is added atomically. A variant includes this file, then the
// products (attention_lanes.glsl or attention_matrices.glsl), then attention_passes.glsl.

#include "memory.glsl"
#include "program.glsl"
#include "attention.glsl"

const uint FORWARD = 0, OF_QUERIES = 1, OF_KEYS = 2, OF_VALUES = 3;
layout(constant_id = 230) const uint PASS = FORWARD;
layout(constant_id = 231) const uint OWN = 16;
layout(constant_id = 232) const uint TILE = 16;  // Divides PAGE, and is at most THREADS.
layout(constant_id = 233) const uint WORDS_0 = 1;  // Of each side of a row, padded with zeros.
layout(constant_id = 234) const uint WORDS_1 = 1;
layout(constant_id = 235) const uint TILE_WORDS = 1;
layout(constant_id = 236) const bool PADDING = false;  // The mask is the same for every head and query.
layout(constant_id = 237) const float DROPOUT = 0.0;
OPERAND(SEEDS, 360)
OPERAND(NORMALIZER, 370)  // Written by FORWARD, and read by the others.
OPERAND(GRADIENT, 380)
OPERAND(AGREEMENT, 390)  // The dot product of a query's result with its gradient.

const bool OWNS_KEYS = PASS >= OF_KEYS, OF_SCORES = PASS == OF_QUERIES || PASS == OF_KEYS;
const uint SUMMED = OF_SCORES ? 0 : 1;  // The side of the streamed rows that is summed.
const uint SUMMED_WORDS = OF_SCORES ? WORDS_0 : WORDS_1, SUMMED_DEPTH = OF_SCORES ? DEPTH : VALUE_DEPTH;

shared uvec4 tiles[TILE_WORDS];

uint head, first_own;  // The keys' head, and the first own row.
uint OWN_ROWS = OWNS_KEYS ? KEYS : count * SHARING;  // `count` is the queries.

uint words_of(uint side) { return side == 0 ? WORDS_0 : WORDS_1; }

// Results are [batch, queries or keys, heads, depth], which is how the next product reads them.
void write_quad(uint own, uint quad, vec4 sums) {
    uint row = first_own + own;
    if (row >= OWN_ROWS || quad * 4 >= SUMMED_DEPTH) return;
    uint line = OWNS_KEYS ? (batch * KEYS + row) * HEADS + head
                          : ((batch * count + row / SHARING) * HEADS + head) * SHARING + row % SHARING;
    finish4(line * SUMMED_DEPTH + quad * 4, sums, SUMMED_DEPTH - quad * 4, WIDTH);
}
