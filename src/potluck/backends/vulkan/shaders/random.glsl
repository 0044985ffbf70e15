// Random numbers as a hash of a key and an element's coordinates. `keyed_uniform` in ir/random.py is the reference.

#ifndef RANDOM_GLSL
#define RANDOM_GLSL

// A multiple of 2^-24 in [0, 1). `word` is the sum of the coordinates, each times its axis's step.
float hashed_uniform(int64_t key, uint word) {
    uint h = word + uint(key);
    h = (h ^ h >> 16) * 0x7FEB352Du;
    h ^= uint(key >> 32);
    h = (h ^ h >> 15) * 0x846CA68Bu;
    return float((h ^ h >> 16) >> 8) * (1.0 / 16777216.0);
}

// The number at the last three coordinates, such as a head, a query and a key. Give 0 for a missing axis.
float keyed_uniform(int64_t key, uint plane, uint row, uint column) {
    return hashed_uniform(key, plane * 0xC2B2AE3Du + row * 0x85EBCA77u + column * 0x9E3779B1u);
}

#endif
