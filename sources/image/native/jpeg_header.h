/* Reads a JPEG's segments up to its first scan (ITU-T T.81, annex B). Every read is bounds-checked. */
#ifndef SHARDLINE_JPEG_HEADER_H
#define SHARDLINE_JPEG_HEADER_H

#include <stddef.h>
#include <stdint.h>
#include <string.h>

enum {
    SOF0 = 0xC0,
    SOF1 = 0xC1,
    DHT = 0xC4,
    JPG = 0xC8,
    DAC = 0xCC,
    SOF15 = 0xCF,
    RST0 = 0xD0,
    RST7 = 0xD7,
    SOI = 0xD8,
    EOI = 0xD9,
    SOS = 0xDA,
    DQT = 0xDB,
    DRI = 0xDD,
    APP0 = 0xE0,
    APP1 = 0xE1,
    APP14 = 0xEE,
};

typedef struct {
    int marker;
    const uint8_t *body; /* what follows the marker and the length */
    size_t size;
} Segment;

typedef struct {
    Segment frame, scan;
    int width, height, components; /* as stored, before the orientation */
    int orientation;               /* EXIF's, or else XMP's: 1 to 8 */
} Header;

static inline int big16(const uint8_t *p) { return p[0] << 8 | p[1]; }

static inline int is_frame(int marker) {
    return marker >= SOF0 && marker <= SOF15 && marker != DHT && marker != JPG && marker != DAC;
}

/* Moves *at past the next segment. Stray bytes are passed over, as libjpeg does. 0: there is no whole one. */
static inline int next_segment(const uint8_t **at, const uint8_t *end, Segment *segment) {
    for (const uint8_t *p = *at; end - p >= 4; p++) {
        int marker = p[1];
        if (p[0] != 0xFF || marker <= 1 || marker == 0xFF || (marker >= RST0 && marker <= RST7)) continue;
        int length = big16(p + 2) < 2 ? 2 : big16(p + 2);
        if (marker == SOI || marker == EOI || length > end - p - 2) return 0;
        *segment = (Segment){marker, p + 4, (size_t)length - 2};
        *at = p + 2 + length;
        return 1;
    }
    return 0;
}

static inline uint32_t tiff_number(const uint8_t *p, int bytes, int little) {
    uint32_t value = 0;
    for (int i = 0; i < bytes; i++) value = value << 8 | p[little ? bytes - 1 - i : i];
    return value;
}

/* The EXIF orientation in an APP1 segment, or 0. Broken metadata does not spoil a sound picture. */
static inline int exif_orientation(Segment app) {
    if (app.size < 14 || memcmp(app.body, "Exif\0\0", 6)) return 0;
    const uint8_t *tiff = app.body + 6;
    size_t size = app.size - 6;
    int little = tiff[0] == 'I';
    size_t at = tiff_number(tiff + 4, 4, little);
    if (at > size - 2) return 0;
    uint32_t entries = tiff_number(tiff + at, 2, little);
    for (at += 2; entries > 0 && at + 12 <= size; entries--, at += 12) {
        if (tiff_number(tiff + at, 2, little) != 0x0112) continue;
        int is_long = tiff_number(tiff + at + 2, 2, little) == 4;
        uint32_t value = tiff_number(tiff + at + 8, is_long ? 4 : 2, little);
        return value >= 1 && value <= 8 ? (int)value : 1;
    }
    return 0;
}

static inline int is_xmp(Segment app) {
    static const char start[] = "http://ns.adobe.com/xap/1.0/"; /* and its closing zero */
    return app.size >= sizeof start && !memcmp(app.body, start, sizeof start);
}

/* The orientation that XMP gives as tiff:Orientation="6" or as <tiff:Orientation>6, or else 1. */
static inline int xmp_orientation(Segment app) {
    static const char name[] = "tiff:Orientation";
    const size_t length = sizeof name - 1, capital = 5; /* The search is for the O, which is rare. */
    for (size_t at = 0; at + length + 2 <= app.size; at++) {
        const uint8_t *found = memchr(app.body + at + capital, 'O', app.size - length - 1 - at);
        if (!found) break;
        at = (size_t)(found - app.body) - capital;
        if (memcmp(app.body + at, name, length)) continue;
        const uint8_t *rest = app.body + at + length; /* At least two bytes are left. */
        int digit = -1;
        if (rest[0] == '>') digit = rest[1] - '0';
        if (rest[0] == '=' && rest[1] == '"' && at + length + 2 < app.size) digit = rest[2] - '0';
        if (digit >= 0 && digit <= 9) return digit >= 1 && digit <= 8 ? digit : 1;
    }
    return 1;
}

static inline int is_jpeg(const uint8_t *data, size_t size) {
    return size >= 2 && data[0] == 0xFF && data[1] == SOI;
}

static inline int has_end_marker(const uint8_t *at, const uint8_t *end) {
    if (end - at >= 2 && end[-2] == 0xFF && end[-1] == EOI) return 1;
    while (end - at >= 2 && (at = memchr(at, 0xFF, (size_t)(end - at - 1))))
        if (*++at == EOI) return 1;
    return 0;
}

/* For data that is_jpeg. Returns NULL, or what is wrong. */
static inline const char *read_header(const uint8_t *data, size_t size, Header *header) {
    const uint8_t *at = data + 2;
    Segment segment, xmp = {0, NULL, 0};
    memset(header, 0, sizeof *header);
    do {
        if (!next_segment(&at, data + size, &segment)) return "it is cut short, or damaged, in its header";
        if (segment.marker == APP1 && !header->orientation) header->orientation = exif_orientation(segment);
        if (segment.marker == APP1 && is_xmp(segment)) xmp = segment;
        if (is_frame(segment.marker)) {
            if (header->frame.body) return "it has two frame headers";
            header->frame = segment;
        }
    } while (segment.marker != SOS);
    header->scan = segment;
    if (header->frame.size < 6) return "it has no frame header";
    header->height = big16(header->frame.body + 1);
    header->width = big16(header->frame.body + 3);
    header->components = header->frame.body[5];
    if (!header->orientation) header->orientation = xmp_orientation(xmp);
    return header->width && header->height ? NULL : "its header gives a width or height of 0";
}

#endif
