/* Steps over the Huffman-coded blocks of a baseline JPEG scan (ITU-T T.81, annexes C and F).
 *
 * Only DC values are worked out. AC coefficients are passed over several to a table look-up, which is
 * what makes this much cheaper than decoding.
 */
#ifndef SHARDLINE_HUFFMAN_SKIP_H
#define SHARDLINE_HUFFMAN_SKIP_H

#include "picture.h"

#define LIKELY(condition) __builtin_expect(!!(condition), 1)

enum { DC_SIZES = 12, LARGEST_AC_SIZE = 10, COEFFICIENTS = 64, ZERO_RUN = 0xF0 };
enum { SHORT_CODE = 8, JUMP_BITS = 12 };
/* A jump holds the bits to drop in its low 6 bits, and above them the coefficients passed plus a flag. */
enum { JUMP_SHIFT = 6, NO_JUMP = 256, END_OF_BLOCK = 512 };
/* A block is at most 27 + 63 * 26 bits, so no MCU (up to 10 blocks) reads this far past where it starts. */
enum { READ_SLACK = 4096 };

typedef struct {
    const uint8_t *counts, *symbols; /* as in the DHT segment */
    uint32_t limit[17];              /* 16-bit values below limit[n] start with a code of up to n bits */
    int32_t base[17];                /* an n-bit code's symbol is symbols[base[n] + code] */
    uint16_t short_codes[1 << SHORT_CODE]; /* length << 8 | symbol, or 0 */
} Codes;

/* Entries [1 << n, 2 << n) serve a window of n bits. The smaller windows only help to build the largest. */
typedef struct {
    uint16_t entries[2 << JUMP_BITS];
} Jumps;

/* `counts` is 16 counts, followed by as many symbols as they add up to. Returns 0 if they overflow. */
static int make_codes(Codes *codes, const uint8_t *counts) {
    memset(codes, 0, sizeof *codes);
    codes->counts = counts;
    codes->symbols = counts + 16;
    for (int length = 1, code = 0, index = 0; length <= 16; length++, code <<= 1) {
        if (code + counts[length - 1] >= 1 << length) return 0;
        codes->base[length] = index - code;
        for (int i = 0; i < counts[length - 1]; i++, code++, index++)
            for (int rest = 0; length <= SHORT_CODE && rest < 1 << (SHORT_CODE - length); rest++)
                codes->short_codes[code << (SHORT_CODE - length) | rest] =
                    length << 8 | codes->symbols[index];
        codes->limit[length] = (uint32_t)code << (16 - length);
    }
    return 1;
}

INLINE int ends_block(int symbol) { return !(symbol & 15) && symbol != ZERO_RUN; }

/* A window's jump is its first symbol plus the jump of the smaller window that is left after it. */
static void make_jumps(Jumps *jumps, const Codes *codes) {
    for (int window = 1; window <= JUMP_BITS; window++) {
        uint16_t *to = jumps->entries + (1 << window), *end = to + (1 << window);
        const uint16_t none = window == JUMP_BITS ? NO_JUMP << JUMP_SHIFT : 0;
        const uint8_t *symbol = codes->symbols;
        for (int length = 1; length <= window; length++) {
            for (int i = 0; i < codes->counts[length - 1]; i++, symbol++) {
                int size = *symbol & 15, left = window - length - size, span = 1 << (window - length);
                int passed = ends_block(*symbol) ? END_OF_BLOCK : (*symbol >> 4) + 1;
                uint16_t jump = size > LARGEST_AC_SIZE ? none : passed << JUMP_SHIFT | (length + size);
                if (left <= 0 || ends_block(*symbol) || size > LARGEST_AC_SIZE) {
                    for (int at = 0; at < span; at++) to[at] = jump;
                } else {
                    const uint16_t *rest = jumps->entries + (1 << left);
                    for (int at = 0; at < 1 << left; at++) to[at] = jump + rest[at];
                    for (int done = 1 << left; done < span; done *= 2)
                        memcpy(to + done, to, done * sizeof *to);
                }
                to += span;
            }
        }
        while (to < end) *to++ = none;
    }
}

/* Reads bits from which the stuffed zeros are gone. Between steps it holds at least JUMP_BITS of them. */
typedef struct {
    const uint8_t *next;
    uint64_t bits; /* from the top down */
    unsigned held;
} Reader;

INLINE uint64_t big_endian(uint64_t value) {
#if __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__
    return __builtin_bswap64(value);
#else
    return value;
#endif
}

INLINE uint64_t load_bits(const uint8_t *p) {
    uint64_t value;
    memcpy(&value, p, 8);
    return big_endian(value);
}

/* Leaves at least 56 bits, without a branch. */
INLINE void refill(Reader *reader) {
    reader->bits |= load_bits(reader->next) >> reader->held;
    reader->next += (63 - reader->held) >> 3;
    reader->held |= 56;
}

INLINE void drop(Reader *reader, unsigned count) {
    reader->bits <<= count;
    reader->held -= count;
}

INLINE Reader reader_at(const uint8_t *byte) {
    Reader reader = {byte, 0, 0};
    refill(&reader);
    return reader;
}

INLINE size_t bits_read(const Reader *reader, const uint8_t *start) {
    return (size_t)(reader->next - start) * 8 - reader->held;
}

/* Returns the next symbol, with at least 40 bits still held, or -1 for a code that is not in the table. */
INLINE int read_symbol(Reader *reader, const Codes *codes) {
    unsigned entry = codes->short_codes[reader->bits >> (64 - SHORT_CODE)];
    refill(reader);
    if (LIKELY(entry)) {
        drop(reader, entry >> 8);
        return entry & 255;
    }
    uint32_t ahead = reader->bits >> 48;
    if (ahead >= codes->limit[16]) return -1;
    unsigned length = SHORT_CODE + 1;
    for (int n = SHORT_CODE + 1; n < 16; n++) length += ahead >= codes->limit[n];
    drop(reader, length);
    return codes->symbols[codes->base[length] + (int32_t)(ahead >> (16 - length))];
}

/* Adds a block's DC difference to *value. Returns 0 on damage. */
INLINE int read_dc(Reader *reader, const Codes *codes, int64_t *value) {
    unsigned size = (unsigned)read_symbol(reader, codes);
    if (size >= DC_SIZES) return 0;
    int64_t negative = ~((int64_t)reader->bits >> 63);
    *value += (int64_t)(reader->bits >> 1 >> (63 - size)) + (negative & (1 - ((int64_t)1 << size)));
    drop(reader, size);
    return 1;
}

/* Passes over a block's AC coefficients. Returns 0 on damage. */
INLINE int skip_ac(Reader *reader, const Codes *codes, const Jumps *jumps) {
    const uint16_t *table = jumps->entries + (1 << JUMP_BITS);
    for (unsigned done = 1;;) {
        /* A jump drops at most 22 bits, so after two the next look-up need not wait for the refill. */
        unsigned jump = table[reader->bits >> (64 - JUMP_BITS)];
        refill(reader);
        if (LIKELY((done += jump >> JUMP_SHIFT) < COEFFICIENTS)) {
            drop(reader, jump & 63);
            jump = table[reader->bits >> (64 - JUMP_BITS)];
            if (LIKELY((done += jump >> JUMP_SHIFT) < COEFFICIENTS)) {
                drop(reader, jump & 63);
                continue;
            }
        }
        if (LIKELY((done - END_OF_BLOCK < COEFFICIENTS) | (done == COEFFICIENTS))) {
            drop(reader, jump & 63);
            return 1;
        }
        /* The code is longer than the window, or the jump would run into the next block. */
        done -= jump >> JUMP_SHIFT;
        int symbol = read_symbol(reader, codes);
        if (symbol < 0 || (symbol & 15) > LARGEST_AC_SIZE) return 0;
        if (ends_block(symbol)) return 1;
        drop(reader, symbol & 15);
        done += (symbol >> 4) + 1;
        if (done >= COEFFICIENTS) return done == COEFFICIENTS;
    }
}

#endif
