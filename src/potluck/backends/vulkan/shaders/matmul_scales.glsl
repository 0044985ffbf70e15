// Part of matmul_cooperative.glsl: bf16 operands on matrix units that take only fp16, whose range is far smaller.
//
// Each row of either operand is multiplied by a power of two, and the sums are divided by it. Finding the right
// powers first would cost another read of the weights. So a workgroup guesses, notes each row's largest
// magnitude as it goes, and sums again if that shows a guess to be wrong. A model's values rarely do.

const bool SCALED = ELEMENT == F16 && A_TYPE == BF16;
const int GUESS = 4;
// The guess suits a row whose largest magnitude is in this range, or is 0.
const float SMALLEST = 1.0 / 1024, TOO_LARGE = 4096;

const uint SCALED_ROWS = SCALED ? TILE_M + TILE_N : 1;  // A's, and then B's.
shared int powers[SCALED_ROWS];
shared uint largest[SCALED_ROWS];  // The bits of a float, which are in the same order as its magnitude.
shared uint wrong_guesses;

// The largest magnitudes that this thread has seen: one for each load along K, or else eight for a side.
vec4 seen[2 * LOADS];
bool guessed;

void guess_scales() {
    for (uint row = gl_LocalInvocationIndex; row < SCALED_ROWS; row += THREADS) {
        powers[row] = GUESS;
        largest[row] = 0;
    }
    if (gl_LocalInvocationIndex == 0) wrong_guesses = 0;
    [[unroll]] for (uint i = 0; i < 2 * LOADS; i++) seen[i] = vec4(0);
    guessed = true;
    barrier();
}

ivec4 four_powers(uint row) { return ivec4(powers[row], powers[row + 1], powers[row + 2], powers[row + 3]); }

uvec4 scaled_to_fp16(uint load) {
    uint side = side_of(load), row = side * TILE_M + place(load).x;
    uvec4 word;
    [[unroll]] for (uint i = 0; i < 2; i++) {
        vec4 x = decode_pairs(BF16, i == 0 ? staged[load].xy : staged[load].zw);
        if (along_k(side)) {
            seen[2 * load].x = max(max(max(max(seen[2 * load].x, abs(x.x)), abs(x.y)), abs(x.z)), abs(x.w));
            x *= powers_of_two(ivec4(powers[row]));
        } else {
            seen[2 * side * LOADS_A + i] = max(seen[2 * side * LOADS_A + i], abs(x));
            x *= powers_of_two(four_powers(row + 4 * i));
        }
        uvec2 pairs = encode_pairs(F16, x);
        word[2 * i] = pairs.x;
        word[2 * i + 1] = pairs.y;
    }
    return word;
}

// Whether a guess was wrong, so that the sums must be made again. All of the workgroup gets the same answer.
bool corrected_scales() {
    if (!guessed) return false;
    guessed = false;
    [[unroll]] for (uint load = 0; load < LOADS; load++) {
        uint side = side_of(load), rows = along_k(side) ? 1 : load == side * LOADS_A ? 8 : 0;
        [[unroll]] for (uint i = 0; i < rows; i++)
            atomicMax(largest[side * TILE_M + place(load).x + i], floatBitsToUint(seen[2 * load + i / 4][i % 4]));
    }
    barrier();
    for (uint row = gl_LocalInvocationIndex; row < SCALED_ROWS; row += THREADS) {
        float magnitude = uintBitsToFloat(largest[row]);
        if (magnitude == 0 || (magnitude >= SMALLEST && magnitude < TOO_LARGE)) continue;
        powers[row] = min(15 - exponent_of(magnitude), 126);
        atomicAdd(wrong_guesses, 1);
    }
    barrier();
    return wrong_guesses > 0;
}

// The sums at row m and columns n to n + 3 of the tile. It takes two factors, since one might be out of range.
vec4 unscaled(vec4 sums, uint m, uint n) {
    ivec4 power = -powers[m] - four_powers(TILE_M + n);
    precise vec4 result = sums * powers_of_two(power / 2) * powers_of_two(power - power / 2);
    return result;
}
