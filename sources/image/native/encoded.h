/* From a file's bytes to the pixels that some views need: ordinary JPEG, and pixels stored as PPM or npy.
 * Anything else, and anything damaged, is left UNDECODED for the Python side to read or explain.
 */
#ifndef SHARDLINE_ENCODED_H
#define SHARDLINE_ENCODED_H

#include "actions.h"
#include "jpeg_cut.h"
#include "libjpeg.h"

/* From what reduction on libjpeg may decode at 1/2, 1/4 and 1/8. Its filter is not ours, so enough must be left
 * for the resize to keep the mean error under 1 of 255. */
enum { HALF_FROM = 5, QUARTER_FROM = 12, EIGHTH_FROM = 40 };
/* A smaller region has too few shrunk pixels to place its edges. */
enum { LEAST_SHRUNK_SIDE = 128 };
/* Cutting out the crop pays only if no more than this share of the image is left. */
static const double MOST_KEPT = 0.75;

typedef struct {
    const uint8_t *at, *end;
} Text;

static int take_word(Text *text, const char *word) {
    size_t length = strlen(word);
    if ((size_t)(text->end - text->at) < length || memcmp(text->at, word, length)) return 0;
    text->at += length;
    return 1;
}

static int take_space(Text *text) { return take_word(text, " ") || take_word(text, "\n"); }

static int take_number(Text *text, int *number) {
    for (*number = 0; text->at < text->end && *text->at >= '0' && *text->at <= '9' && *number < LONGEST / 10;)
        *number = *number * 10 + *text->at++ - '0';
    return *number > 0;
}

static int take_ppm_header(Text *text, int *width, int *height) {
    return take_word(text, "P6") && take_space(text) && take_number(text, width) && take_space(text) &&
           take_number(text, height) && take_space(text) && take_word(text, "255") && take_space(text);
}

static int take_npy_header(Text *text, int *width, int *height) {
    if (!take_word(text, "\x93NUMPY\x01") || text->end - text->at < 3) return 0;
    ptrdiff_t length = text->at[1] | text->at[2] << 8;
    if (length > text->end - text->at - 3) return 0;
    Text header = {text->at + 3, text->at + 3 + length};
    text->at = header.end;
    return take_word(&header, "{'descr': '|u1', 'fortran_order': False, 'shape': (") && take_number(&header, height) &&
           take_word(&header, ", ") && take_number(&header, width) && take_word(&header, ", 3), }");
}

/* Grey, or colour whose chroma is whole or subsampled in one of the usual ways. */
static int is_ordinary(const Header *header) {
    const uint8_t *frame = header->frame.body;
    if (frame[0] != 8 || header->frame.size != 6 + 3 * (size_t)header->components) return 0;
    if (header->components != 3) return header->components == 1;
    return frame[10] == 0x11 && frame[13] == 0x11 && memchr("\x11\x21\x22\x12\x41", frame[7], 5);
}

/* Finds the size and the orientation, and for stored pixels, those too. */
static Status open_encoded(Source *source, const uint8_t *data, size_t size) {
    Text ppm = {data, data + size}, npy = ppm;
    int width, height;
    Text *stored = take_ppm_header(&ppm, &width, &height) ? &ppm : take_npy_header(&npy, &width, &height) ? &npy : NULL;
    if (stored) {
        *source = (Source){{(uint8_t *)stored->at, width, height}, 0, 0, 1, width, height, 1};
        return (size_t)(stored->end - stored->at) == pixels_in(source->pixels) * 3 ? DONE : UNDECODED;
    }
    Header header;
    if (!is_jpeg(data, size) || read_header(data, size, &header) || !is_ordinary(&header) ||
        !has_end_marker(header.scan.body + header.scan.size, data + size))
        return UNDECODED;
    int turned = header.orientation >= 5;
    *source = (Source){{NULL, header.width, header.height}, 0, 0, 1, turned ? header.height : header.width,
                       turned ? header.width : header.height, header.orientation};
    return DONE;
}

static Plan first_plan(const Source *source, const Draw *drawn) {
    Plan plan = whole_plan(source->width, source->height);
    gather(&plan, drawn->actions, drawn->actions + drawn->count);
    return plan;
}

/* How many times smaller a JPEG may be decoded for all these views: 1, 2, 4 or 8. */
static int shrink_for(const Source *source, const Draw *views, int count) {
    int reduction = EIGHTH_FROM;
    for (int view = 0; view < count; view++) {
        Plan plan = first_plan(source, &views[view]);
        if (plan.x.interpolation > CUBIC || least(plan.x.extent, plan.y.extent) < LEAST_SHRUNK_SIDE) return 1;
        reduction = least(reduction, least(plan.x.extent / plan.x.resized, plan.y.extent / plan.y.resized));
    }
    return reduction >= EIGHTH_FROM ? 8 : reduction >= QUARTER_FROM ? 4 : reduction >= HALF_FROM ? 2 : 1;
}

/* Decodes the part of an opened JPEG that lies under any of the views. */
static Status decode_under(Source *source, const uint8_t *data, size_t size, const Draw *views, int count,
                           Buffer *stream, Buffer *pixels) {
    int shrink = source->shrink = shrink_for(source, views, count);
    Rectangle needed = {LONGEST, LONGEST, 0, 0};
    for (int view = 0; view < count; view++) {
        Plan plan = as_stored(first_plan(source, &views[view]), source->orientation, shrink);
        Span x = footprint(&plan.x), y = footprint(&plan.y);
        needed = (Rectangle){least(needed.left, x.from * shrink), least(needed.top, y.from * shrink),
                             most(needed.right, x.to * shrink), most(needed.bottom, y.to * shrink)};
    }
    size_t room = 4 * (size + READ_SLACK);
    if (!reserve(stream, room)) return NO_MEMORY;
    Cutter cutter = {.data = data, .end = data + size};
    size_t cut_size = cut(&cutter, &needed, shrink, MOST_KEPT, stream->data, room);
    if (cut_size) data = stream->data, size = cut_size;
    else needed = (Rectangle){0, 0, source->pixels.width, source->pixels.height};
    source->left = needed.left, source->top = needed.top;
    source->pixels = (Picture){NULL, (needed.right - needed.left + shrink - 1) / shrink,
                               (needed.bottom - needed.top + shrink - 1) / shrink};
    if (!(source->pixels.data = reserve(pixels, pixels_in(source->pixels) * 3))) return NO_MEMORY;
    return decode_jpeg(data, size, shrink, source->pixels) ? DONE : UNDECODED;
}

#endif
