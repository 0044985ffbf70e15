/* Reading a chunk of any format. All of it is inlined for a constant Format, so that its loops and branches
 * are gone, and a few loads, shifts and masks remain. */

enum { AHEAD = 4096 }; /* bytes to prefetch by: the processor's own prefetching stops at each page */

/* Products take levels less the lowest, since x86 multiplies unsigned bytes by signed ones. Where two such
 * products could overflow a sum, or on Arm, they take the levels themselves. */
INLINE int stays_signed(const Format *f) {
    return SIGNED_WEIGHTS || (SUMS_IN_16_BITS && f->highest - f->lowest > 127);
}
INLINE int lift(const Format *f) { return stays_signed(f) ? 0 : -f->lowest; }
INLINE int chunk_bytes(const Format *f) { return CHUNK / f->size * f->nbytes; }
INLINE int at_least_0(int x) { return x < 0 ? 0 : x; }

INLINE void prefetch(const uint8_t *from, int bytes) {
    for (int line = 0; line < bytes; line += 64) __builtin_prefetch(from + line);
}

/* The levels of the chunk's `v`th vector of elements, plus `added`. */
INLINE vb read_levels(const Format *f, const uint8_t *chunk, int v, int added) {
    vb codes = {0};
    int position = 0;
    UNROLLED for (int p = 0; p < f->codes.count; p++) {
        const Piece *piece = f->codes.pieces + p;
        const int32_t *shift = piece->shift + v * RUNS;
        vb bytes = load_runs(chunk, piece->byte + v * RUNS);
        if (piece->in_bits) {
            vb bit = EACH_LANE(vb, 1 << i % 8);
            bytes = (vb)((look_up(bytes, EACH_LANE(vb, (shift[i / 16] + i % 16) / 8)) & bit) == bit);
        } else {
            bytes = (vb)((vu)bytes >> EACH_LANE(vu, at_least_0(shift[i / 4] - position))
                                   << EACH_LANE(vu, at_least_0(position - shift[i / 4])));
        }
        codes |= bytes & (uint8_t)(((1 << piece->width) - 1) << position);
        position += piece->width;
    }
    if (f->has_levels) return look_up(EACH_LANE(vb, f->levels[i % 16] + added), codes);
    return codes + (uint8_t)(added - f->codes.zero);
}

INLINE gf read_field(const Field *field, const uint8_t *chunk, int first) {
    gi number = {0};
    int position = 0;
    UNROLLED for (int p = 0; p < field->count; p++) {
        const Piece *piece = field->pieces + p;
        gi bytes = pick_bytes(chunk + piece->base, EACH_LANE(gi, piece->byte[first + i]));
        bytes = bytes >> EACH_LANE(gi, at_least_0(piece->shift[first + i] - position))
                      << EACH_LANE(gi, at_least_0(position - piece->shift[first + i]));
        number |= piece->width == 8 ? bytes : bytes & ((1 << piece->width) - 1) << position;
        position += piece->width;
    }
    return __builtin_convertvector(field->is_signed ? (number ^ 128) - 128 : number - field->zero, gf);
}

/* The scales of the groups from `first`. */
INLINE gf read_scales(const Format *f, const uint8_t *chunk, int first) {
    int stride = f->size == CHUNK ? 0 : f->nbytes;
    const uint8_t *from = chunk + first * stride + f->scale;
    gf scales;
    if (f->power_of_two) {
        gi power = EACH_LANE(gi, from[i * stride]), subnormal = power < 2;
        scales = (gf)((subnormal & (power + 1) << 21) | (((power - 1) & ~subnormal) << 23));
    } else {
        scales = load_halves(from, stride);
    }
    return f->group_scales.count ? scales * read_field(&f->group_scales, chunk, first) : scales;
}

INLINE gf read_offsets(const Format *f, const uint8_t *chunk, int first) {
    int stride = f->size == CHUNK ? 0 : f->nbytes;
    gf offsets = load_halves(chunk + first * stride + f->offset, stride) * (float)f->offset_sign;
    return f->group_offsets.count ? offsets * read_field(&f->group_offsets, chunk, first) : offsets;
}

/* The offsets that go with lifted levels. */
INLINE gf lifted_offsets(const Format *f, const uint8_t *chunk, int first, gf scales) {
    if (!f->offset_sign) return scales * (float)-lift(f);
    return lift(f) ? read_offsets(f, chunk, first) - scales * (float)lift(f) : read_offsets(f, chunk, first);
}

INLINE void unpack(const Format *f, const uint8_t *restrict chunk, Chunk *restrict to) {
    UNROLLED for (int v = 0; v < CHUNK / WIDTH; v++)
        STORE(to->bytes + v * WIDTH, read_levels(f, chunk, v, lift(f)));
    UNROLLED for (int g = 0; g < CHUNK / f->group; g += GROUP_LANES) {
        gf scales = read_scales(f, chunk, g);
        STORE(to->factors + g, scales);
        STORE(to->factors + CHUNK / f->group + g, lifted_offsets(f, chunk, g, scales));
    }
}

/* Rounds as the reference does. */
INLINE void decode(const Format *f, const uint8_t *restrict chunk, float *restrict to) {
    int8_t levels[CHUNK];
    float scales[16], offsets[16];
    UNROLLED for (int v = 0; v < CHUNK / WIDTH; v++) STORE(levels + v * WIDTH, read_levels(f, chunk, v, 0));
    UNROLLED for (int g = 0; g < CHUNK / f->group; g += GROUP_LANES) {
        STORE(scales + g, read_scales(f, chunk, g));
        if (f->offset_sign) STORE(offsets + g, read_offsets(f, chunk, g));
    }
    for (int g = 0; g < CHUNK / f->group; g++)
        UNROLLED for (int i = 0; i < f->group; i += LANES) {
            vf values = to_float(widen_bytes(levels + g * f->group + i)) * scales[g];
            STORE(to + g * f->group + i, f->offset_sign ? values + offsets[g] : values);
        }
}

/* Adds halves, so that few additions wait for another. */
INLINE float total(vf x, gf more) {
    float lanes[LANES];
    STORE(lanes, x);
    UNROLLED for (int i = 0; i < LANES; i += GROUP_LANES) more += LOAD(gf, lanes + i);
    float sum = (more[0] + more[2]) + (more[1] + more[3]);
    UNROLLED for (int i = 4; i < GROUP_LANES; i += 4)
        sum += (more[i] + more[i + 2]) + (more[i + 1] + more[i + 3]);
    return sum;
}

/* The product of a row of the weight with a row of x, whose chunks lie `step` apart. After its `whole`
 * chunks, the weight's row may have one more at `rest`. */
INLINE float dot(const Format *f, const uint8_t *chunk, int64_t whole, const uint8_t *rest, const Chunk *x,
                 int64_t step) {
    vf products[2] = {0};
    gf offsets = {0};
    int vectors = GROUP_LANES * f->group / WIDTH;
    for (int64_t c = 0; c < whole + (rest != NULL); c++, chunk += chunk_bytes(f), x += step) {
        prefetch(chunk + AHEAD, chunk_bytes(f));
        if (f->size < CHUNK && c == whole) chunk = rest;
        UNROLLED for (int g = 0; g < CHUNK / f->group; g += GROUP_LANES) {
            gf scales = read_scales(f, chunk, g), both = scales * LOAD(gf, x->factors + g);
            if (f->offset_sign || lift(f)) {
                gf totals = LOAD(gf, x->factors + CHUNK / f->group + g);
                offsets = group_muladd(lifted_offsets(f, chunk, g, scales), totals, offsets);
            }
            UNROLLED for (int own = 0; own < vectors; own++) {
                int v = g / GROUP_LANES * vectors + own;
                vb levels = read_levels(f, chunk, v, lift(f)), bytes = LOAD(vb, x->bytes + v * WIDTH);
                vi sums = finish_sums(add_products((vi){0}, levels, bytes, stays_signed(f)));
                vf scale = spread(both, EACH_LANE(vi, (own * WIDTH + 4 * i) / f->group));
                products[v % 2] = muladd(to_float(sums), scale, products[v % 2]);
            }
        }
    }
    return total(products[0] + products[1], offsets);
}
