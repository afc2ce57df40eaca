/* Cuts a rectangle of MCUs out of a baseline JPEG without loss, giving a smaller JPEG.
 *
 * The coded bits of the kept MCUs are copied. Only DC values, which are coded as differences, are written
 * anew where a run of them starts. Anything unusual or damaged is declined, and left for libjpeg to judge.
 */
#ifndef SHARDLINE_JPEG_CUT_H
#define SHARDLINE_JPEG_CUT_H

#include "huffman_skip.h"
#include "jpeg_header.h"

enum { TABLES = 2, MOST_BLOCKS = 10 };
/* libjpeg upsamples a very narrow image in another way. */
enum { LEAST_COLUMNS = 3 };

/* A DC table with a code for every size: an optimised one has only those that the whole image needed. */
typedef struct {
    uint8_t table[16 + 256 + DC_SIZES];
    int bytes;
    uint16_t code[DC_SIZES];
    uint8_t length[DC_SIZES];
} DcEncoder;

typedef struct {
    const Codes *dc, *ac;
    const Jumps *jumps;
    const DcEncoder *encoder;
    int component;
} Block;

typedef struct {
    uint8_t *next, *end;
    uint64_t bits; /* from the top down; fewer than 8 between calls, and already stored at `next` */
    unsigned held;
} Writer;

typedef struct {
    const uint8_t *data, *end;
    Header header;
    int mcu_width, mcu_height, columns, rows, interval, block_count;
    Block blocks[MOST_BLOCKS];
    Codes dc[TABLES], ac[TABLES];
    Jumps jumps[TABLES];
    DcEncoder encoders[TABLES];
    uint8_t *scan; /* unstuffed; each restart marker stays, as two bytes */
    size_t scan_size;
    Reader reader;
    int64_t dc_read[3], dc_written[3];
    Writer writer;
} Cutter;

static int read_sampling(Cutter *c) {
    Segment frame = c->header.frame, scan = c->header.scan;
    size_t count = c->header.components;
    if ((frame.marker != SOF0 && frame.marker != SOF1) || frame.body[0] != 8 || (count != 1 && count != 3) ||
        frame.size != 6 + 3 * count || scan.size != 4 + 2 * count || scan.body[0] != count ||
        memcmp(scan.body + 1 + 2 * count, "\x00\x3F\x00", 3))
        return 0;
    for (size_t i = 0; i < count; i++) {
        const uint8_t *component = frame.body + 6 + 3 * i, *choice = scan.body + 1 + 2 * i;
        int sampling = count == 1 ? 0x11 : component[1], dc = choice[1] >> 4, ac = choice[1] & 15;
        int across = sampling >> 4, down = sampling & 15;
        if (choice[0] != component[0] || dc >= TABLES || ac >= TABLES || (i > 0 && sampling != 0x11) ||
            (across != 1 && across != 2 && across != 4) || (down != 1 && down != 2))
            return 0;
        if (i == 0) c->mcu_width = across * 8, c->mcu_height = down * 8;
        for (int n = 0; n < across * down; n++)
            c->blocks[c->block_count++] =
                (Block){&c->dc[dc], &c->ac[ac], &c->jumps[ac], &c->encoders[dc], (int)i};
    }
    c->columns = (c->header.width + c->mcu_width - 1) / c->mcu_width;
    c->rows = (c->header.height + c->mcu_height - 1) / c->mcu_height;
    return 1;
}

/* The missing sizes get 16-bit codes after all the others, which therefore keep theirs. */
static int make_encoder(DcEncoder *encoder, const Codes *codes) {
    int code = 0, count = 0;
    memset(encoder->length, 0, sizeof encoder->length);
    for (int length = 1; length <= 16; length++) {
        code <<= 1;
        for (int i = 0; i < codes->counts[length - 1]; i++, code++) {
            int size = codes->symbols[count++];
            if (size < DC_SIZES)
                encoder->code[size] = (uint16_t)code, encoder->length[size] = (uint8_t)length;
        }
    }
    encoder->bytes = 16 + count;
    memcpy(encoder->table, codes->counts, encoder->bytes);
    for (int size = 0; size < DC_SIZES; size++) {
        if (encoder->length[size]) continue;
        if (code >= 0xFFFF || ++count > 255) return 0;
        encoder->code[size] = (uint16_t)code++, encoder->length[size] = 16;
        encoder->table[15]++;
        encoder->table[encoder->bytes++] = (uint8_t)size;
    }
    return 1;
}

static int read_huffman_tables(Cutter *c, Segment segment) {
    for (const uint8_t *at = segment.body, *end = at + segment.size; at < end;) {
        if (end - at < 17) return 0;
        int is_ac = at[0] >> 4, slot = at[0] & 15, count = 0;
        for (int i = 1; i <= 16; i++) count += at[i];
        if (is_ac > 1 || slot >= TABLES || count > 256 || count > end - at - 17) return 0;
        Codes *codes = is_ac ? &c->ac[slot] : &c->dc[slot];
        if (!make_codes(codes, at + 1) || (!is_ac && !make_encoder(&c->encoders[slot], codes))) return 0;
        at += 17 + count;
    }
    return 1;
}

static int read_tables(Cutter *c) {
    Segment segment;
    for (const uint8_t *at = c->data + 2; next_segment(&at, c->end, &segment) && segment.marker != SOS;) {
        if (segment.marker == DHT && !read_huffman_tables(c, segment)) return 0;
        if (segment.marker == DRI) {
            if (segment.size != 2) return 0;
            c->interval = big16(segment.body);
        }
    }
    for (int i = 0; i < c->block_count; i++)
        if (!c->blocks[i].dc->counts || !c->blocks[i].ac->counts) return 0;
    for (int slot = 0; slot < TABLES; slot++)
        if (c->ac[slot].counts) make_jumps(&c->jumps[slot], &c->ac[slot]);
    return 1;
}

/* Copies the scan without its stuffed zeros. It must run to the end marker, past no other but restarts. */
static int unstuff(Cutter *c, int *restarts) {
    const uint8_t *at = c->header.scan.body + c->header.scan.size, *mark;
    uint8_t *to = c->scan;
    while (c->end - at >= 2 && (mark = memchr(at, 0xFF, (size_t)(c->end - at - 1)))) {
        memcpy(to, at, (size_t)(mark - at) + 2);
        to += mark - at;
        at = mark + 2;
        if (mark[1] == EOI) {
            c->scan_size = (size_t)(to - c->scan);
            memset(to, 0, READ_SLACK);
            return 1;
        }
        if (mark[1] && mark[1] != RST0 + ((*restarts)++ & 7)) return 0;
        to += mark[1] ? 2 : 1;
    }
    return 0;
}

static int pass_restart(Cutter *c, int number) {
    size_t at = (bits_read(&c->reader, c->scan) + 7) / 8;
    if (at + 2 > c->scan_size || c->scan[at] != 0xFF || c->scan[at + 1] != RST0 + (number & 7)) return 0;
    c->reader = reader_at(c->scan + at + 2);
    memset(c->dc_read, 0, sizeof c->dc_read);
    return 1;
}

INLINE int skip_mcus_inline(Cutter *c, int count) {
    Reader reader = c->reader;
    const uint8_t *end = c->scan + c->scan_size + 8;
    for (const Block *last = c->blocks + c->block_count; count > 0; count--) {
        for (const Block *block = c->blocks; block < last; block++)
            if (!read_dc(&reader, block->dc, &c->dc_read[block->component]) ||
                !skip_ac(&reader, block->ac, block->jumps))
                return 0;
        if (reader.next > end) return 0;
    }
    c->reader = reader;
    return bits_read(&reader, c->scan) <= c->scan_size * 8;
}

#if defined(__x86_64__) && defined(__GNUC__)
/* The same code, compiled with shifts that take their count from any register. */
__attribute__((target("bmi,bmi2"))) static int skip_mcus_bmi(Cutter *c, int count) {
    return skip_mcus_inline(c, count);
}
#endif

static int skip_mcus(Cutter *c, int count) {
#if defined(__x86_64__) && defined(__GNUC__)
    if (__builtin_cpu_supports("bmi") && __builtin_cpu_supports("bmi2")) return skip_mcus_bmi(c, count);
#endif
    return skip_mcus_inline(c, count);
}

/* Writes the top `count` bits, 1 to 56, of `bits`. The caller has made sure of the room. */
INLINE void put(Writer *writer, uint64_t bits, unsigned count) {
    writer->bits |= (bits & ~(UINT64_MAX >> count)) >> writer->held;
    writer->held += count;
    uint64_t bytes = big_endian(writer->bits);
    memcpy(writer->next, &bytes, 8);
    writer->next += writer->held >> 3;
    writer->bits <<= writer->held & 56;
    writer->held &= 7;
}

/* Copies the scan from bit `from` up to the reader, and leaves room for a DC value or the last padding. */
static int copy_bits(Cutter *c, size_t from) {
    size_t to = bits_read(&c->reader, c->scan);
    Writer writer = c->writer;
    if (to > c->scan_size * 8 || (size_t)(writer.end - writer.next) < (to - from) / 8 + 32) return 0;
    const uint8_t *at = c->scan + from / 8;
    size_t left = to - from;
    for (; left >= 56; left -= 56, at += 7) put(&writer, load_bits(at) << from % 8, 56);
    if (left) put(&writer, load_bits(at) << from % 8, (unsigned)left);
    c->writer = writer;
    return 1;
}

static int write_dc(Writer *writer, const DcEncoder *encoder, int64_t difference) {
    uint64_t magnitude = difference < 0 ? -difference : difference;
    unsigned size = magnitude ? 64 - __builtin_clzll(magnitude) : 0;
    if (size >= DC_SIZES) return 0;
    uint64_t low = (uint64_t)(difference - (difference < 0)) & ((1u << size) - 1);
    unsigned count = encoder->length[size] + size;
    put(writer, ((uint64_t)encoder->code[size] << size | low) << (64 - count), count);
    return 1;
}

static int keep_mcus(Cutter *c, int count) {
    for (const Block *block = c->blocks; block < c->blocks + c->block_count; block++) {
        int64_t *value = &c->dc_read[block->component], *written = &c->dc_written[block->component];
        if (!read_dc(&c->reader, block->dc, value) ||
            !write_dc(&c->writer, block->encoder, *value - *written))
            return 0;
        *written = *value;
        size_t from = bits_read(&c->reader, c->scan);
        if (!skip_ac(&c->reader, block->ac, block->jumps) || !copy_bits(c, from)) return 0;
    }
    size_t from = bits_read(&c->reader, c->scan);
    if (!skip_mcus(c, count - 1) || !copy_bits(c, from)) return 0;
    memcpy(c->dc_written, c->dc_read, sizeof c->dc_read);
    return 1;
}

/* Goes through the scan in runs that no edge of `kept` and no restart divides. The rows below `kept` are walked too,
 * so that what counts as damaged does not depend on the seed. */
static int walk(Cutter *c, Rectangle kept) {
    c->reader = reader_at(c->scan);
    for (int mcu = 0, count; mcu < c->rows * c->columns; mcu += count) {
        int row = mcu / c->columns, column = mcu % c->columns;
        int wanted = row >= kept.top && row < kept.bottom && column < kept.right;
        count = (!wanted ? c->columns : column < kept.left ? kept.left : kept.right) - column;
        if (c->interval) {
            if (mcu && mcu % c->interval == 0 && !pass_restart(c, mcu / c->interval - 1)) return 0;
            count = least(count, c->interval - mcu % c->interval);
        }
        if (!(wanted && column >= kept.left ? keep_mcus(c, count) : skip_mcus(c, count))) return 0;
    }
    if (c->writer.held) put(&c->writer, UINT64_MAX, 8 - c->writer.held);
    return 1;
}

static uint8_t *put16(uint8_t *to, int value) {
    to[0] = (uint8_t)(value >> 8), to[1] = (uint8_t)value;
    return to + 2;
}

static uint8_t *put_segment(uint8_t *to, Segment segment) {
    to = put16(put16(to, 0xFF00 | segment.marker), (int)segment.size + 2);
    return (uint8_t *)memcpy(to, segment.body, segment.size) + segment.size;
}

/* At most the original header's bytes, and the DC tables once more. */
static uint8_t *put_header(const Cutter *c, uint8_t *to, Rectangle pixels) {
    Segment segment;
    to = put16(to, 0xFF00 | SOI);
    for (const uint8_t *at = c->data + 2; next_segment(&at, c->end, &segment) && segment.marker != SOS;) {
        int marker = segment.marker; /* APP0 and APP14 tell the colour space. */
        if (marker == DQT || marker == DHT || marker == APP0 || marker == APP14 || is_frame(marker))
            to = put_segment(to, segment);
        if (is_frame(marker))
            put16(put16(to - segment.size + 1, pixels.bottom - pixels.top), pixels.right - pixels.left);
    }
    for (int slot = 0; slot < TABLES; slot++) {
        if (!c->dc[slot].counts) continue;
        const DcEncoder *encoder = &c->encoders[slot];
        to = put16(put16(to, 0xFF00 | DHT), encoder->bytes + 3);
        *to++ = (uint8_t)slot;
        to = (uint8_t *)memcpy(to, encoder->table, encoder->bytes) + encoder->bytes;
    }
    return put_segment(to, c->header.scan);
}

static uint8_t *put_stuffed(uint8_t *to, const uint8_t *at, const uint8_t *end) {
    for (const uint8_t *mark; (mark = memchr(at, 0xFF, (size_t)(end - at))); at = mark + 1) {
        to = (uint8_t *)memcpy(to, at, (size_t)(mark - at)) + (mark - at);
        to = put16(to, 0xFF00);
    }
    return (uint8_t *)memcpy(to, at, (size_t)(end - at)) + (end - at);
}

/* The MCUs under some pixels. Subsampled colour is interpolated from its neighbours, hence the margin. */
static Rectangle covering(const Cutter *c, Rectangle pixels, int margin) {
    int across = c->mcu_width > 8 ? margin : 0, down = c->mcu_height > 8 ? margin : 0;
    int right = least(c->columns, (pixels.right + across + c->mcu_width - 1) / c->mcu_width);
    int bottom = least(c->rows, (pixels.bottom + down + c->mcu_height - 1) / c->mcu_height);
    int left = most(0, least((pixels.left - across) / c->mcu_width, right - LEAST_COLUMNS));
    return (Rectangle){left, most(0, pixels.top - down) / c->mcu_height,
                       most(right, least(LEAST_COLUMNS, c->columns)), bottom};
}

/* Returns the size of the new JPEG, at the start of `room`, and widens *pixels to it; or returns 0. */
static size_t cut(Cutter *c, Rectangle *pixels, int margin, double most_kept, uint8_t *room, size_t room_size) {
    size_t size = (size_t)(c->end - c->data), part = size + READ_SLACK;
    if (room_size / 4 < part || !is_jpeg(c->data, size) || read_header(c->data, size, &c->header) ||
        !read_sampling(c) || pixels->left >= c->header.width || pixels->top >= c->header.height)
        return 0;
    Rectangle kept = covering(c, *pixels, margin);
    if ((kept.right - kept.left) * (kept.bottom - kept.top) > most_kept * c->columns * c->rows) return 0;
    /* The result takes up to three parts (a header, and bits that stuffing may double). It is written last,
     * so it can overwrite the unstuffed scan, which keeps the memory that is touched small. */
    uint8_t *bits = room + 3 * part;
    c->scan = room;
    c->writer = (Writer){bits, bits + part, 0, 0};
    int restarts = 0;
    if (!read_tables(c) || !unstuff(c, &restarts) ||
        restarts != (c->interval ? (c->columns * c->rows - 1) / c->interval : 0) ||
        !walk(c, kept))
        return 0;
    *pixels = (Rectangle){kept.left * c->mcu_width, kept.top * c->mcu_height,
                          least(kept.right * c->mcu_width, c->header.width),
                          least(kept.bottom * c->mcu_height, c->header.height)};
    return (size_t)(put16(put_stuffed(put_header(c, room, *pixels), bits, c->writer.next), 0xFF00 | EOI) -
                    room);
}

#endif
