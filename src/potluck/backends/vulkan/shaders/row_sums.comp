// An embedding's gradient: row r of `count` is the sum of the given rows whose index is r.
// They are added in order, so the result repeats to the bit, as one made of atomic additions would not.
// A workgroup takes ROWS rows, and first marks the places whose index is one of those.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "memory.glsl"
#include "program.glsl"

SIZE(uint, PLACES, 210);
SIZE(uint, COLUMNS, 211);
layout(constant_id = 212) const uint ROWS = 1;  // Up to 32.
layout(constant_id = 213) const uint SPAN = 1;  // Places to a mark.
layout(constant_id = 214) const uint TYPE = F32;
SIZE(int, ROW_STRIDE, 215);
SIZE(int, COLUMN_STRIDE, 216);
SIZE(uint, RUN, 217);  // Neighbours that one aligned load may take.
layout(constant_id = 218) const uint INDEX_TYPE = I64;
SIZE(int, INDEX_STRIDE, 219);
layout(constant_id = 220) const int SKIPPED = -1;  // The padding's row stays zero.
layout(constant_id = 221) const uint MOST_WORDS = 1;

uint WORDS = (PLACES + 32 * SPAN - 1) / (32 * SPAN), BANDS = (COLUMNS + 4 * THREADS - 1) / (4 * THREADS);

shared uint marks[MOST_WORDS];
shared uint found;  // A bit for each row that has a place.

// The forward pass has checked that every index is in range.
uint index_at(uint place) { return Word(element(address[OPERANDS + 1], INDEX_TYPE, int(place) * INDEX_STRIDE)).value; }

void main() {
    if (group_index() >= groups) return;
    uint thread = gl_LocalInvocationIndex, first = group_index() / BANDS * ROWS;
    uint column = (group_index() % BANDS * THREADS + thread) * 4;
    for (uint i = thread; i < WORDS; i += THREADS) marks[i] = 0;
    if (thread == 0) found = 0;
    barrier();
    for (uint place = thread; place < PLACES; place += THREADS) {
        uint index = index_at(place), mark = place / SPAN;
        if (index - first < ROWS && int(index) != SKIPPED) {
            atomicOr(marks[mark / 32], 1u << mark % 32);
            atomicOr(found, 1u << (index - first));
        }
    }
    barrier();
    if (column >= COLUMNS) return;

    [[dont_unroll]] for (uint row = first; row < min(first + ROWS, count); row++) {
        vec4 sum = vec4(0);
        uint words = (found >> (row - first) & 1u) == 0 ? 0 : WORDS;
        [[dont_unroll]] for (uint word = 0; word < words; word++) {
            for (uint bits = marks[word]; bits != 0; bits &= bits - 1) {
                for (uint i = 0; i < SPAN; i++) {
                    uint place = (32 * word + findLSB(bits)) * SPAN + i;
                    if (ROWS * SPAN > 1 && (place >= PLACES || index_at(place) != row)) continue;
                    int at = int(place) * ROW_STRIDE + int(column) * COLUMN_STRIDE;
                    sum += RUN >= 4 ? load_float4(address[OPERANDS], TYPE, at)
                                    : gather_float4(address[OPERANDS], TYPE, at, COLUMN_STRIDE, COLUMNS - column);
                }
            }
        }
        finish4(row * COLUMNS + column, sum, COLUMNS - column, WIDTH);
    }
}
