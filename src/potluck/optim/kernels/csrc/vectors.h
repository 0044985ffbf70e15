/* Vectors of LANES elements, with C's operators. A cast between them keeps the bits. */
#include <string.h>

typedef float vf __attribute__((vector_size(4 * LANES)));
typedef int32_t vi __attribute__((vector_size(4 * LANES)));
typedef uint32_t vu __attribute__((vector_size(4 * LANES)));

static const float CLASSIC_LEVELS[16] = {-0.8875f, -0.6625f, -0.4375f, -0.2125f, -0.0775f, -0.0325f,
                                         -0.0055f, 0.0f,     0.0055f,  0.0325f,  0.0775f,  0.2125f,
                                         0.4375f,  0.6625f,  0.8875f,  1.0f};

INLINE vf splat(float x) { return x - (vf){0}; }
INLINE vf magnitude(vf x) { return (vf)((vu)x & 0x7FFFFFFF); }
INLINE vf with_sign(vf positive, vf sign) { return (vf)((vu)positive | ((vu)sign & 0x80000000)); }
INLINE vf to_float(vi x) { return __builtin_convertvector(x, vf); }

INLINE vf load_floats(const void *from) {
    vf x;
    memcpy(&x, from, sizeof x);
    return x;
}

INLINE void store_floats(void *to, vf x) { memcpy(to, &x, sizeof x); }
