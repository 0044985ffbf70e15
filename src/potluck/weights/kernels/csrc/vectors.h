/* Vectors with C's operators. A cast between them keeps the bits.
 *
 * Elements come in vectors of LANES words. Groups' numbers come in vectors of GROUP_LANES. */
enum { WIDTH = 4 * LANES, RUNS = WIDTH / 16 };

typedef float vf __attribute__((vector_size(WIDTH)));
typedef int32_t vi __attribute__((vector_size(WIDTH)));
typedef uint32_t vu __attribute__((vector_size(WIDTH)));
typedef uint8_t vb __attribute__((vector_size(WIDTH)));
typedef float gf __attribute__((vector_size(4 * GROUP_LANES)));
typedef int32_t gi __attribute__((vector_size(4 * GROUP_LANES)));

#define LOAD(type, from) ({ type loaded; memcpy(&loaded, from, sizeof loaded); loaded; })
#define STORE(to, value) ({ __typeof__(value) stored = value; memcpy(to, &stored, sizeof stored); })
/* The vector whose lane `i` is `value`, which the compiler works out if it is constant. */
#define EACH_LANE(type, value) ({ \
    type made = {0}; \
    UNROLLED for (int i = 0; i < (int)(sizeof made / sizeof made[0]); i++) made[i] = value; \
    made; \
})

INLINE vf splat(float x) { return x - (vf){0}; }
INLINE vf to_float(vi x) { return __builtin_convertvector(x, vf); }
