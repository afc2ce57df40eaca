/* Decodes with the libjpeg-turbo that Pillow has loaded, which, unlike its Python wrappers, needs no GIL.
 *
 * Its headers are not needed. The structures here are the leading fields of its public ones, which are the same in
 * versions 6.2 to 8 of the interface. The library itself tells its version and the whole size, by refusing wrong ones.
 * jpeg.py holds it to simplejpeg's bytes on a test image before it is used.
 */
#ifndef SHARDLINE_LIBJPEG_H
#define SHARDLINE_LIBJPEG_H

#include <dlfcn.h>
#include <setjmp.h>

#include "picture.h"

typedef struct Decompressor Decompressor;

typedef struct {
    void (*on_error)(Decompressor *), (*on_message)(Decompressor *, int level);
    void *other_methods[3];
    int code, parameters[20];
    void *rest[32];
    jmp_buf escape; /* ours */
} JpegErrors;

struct Decompressor {
    JpegErrors *errors;
    void *memory, *progress, *client;
    int is_decompressor, state;
    void *source;
    unsigned stored_width, stored_height;
    int components, stored_colours, colours;
    unsigned scale_numerator, scale_denominator;
    double gamma;
    int options[12]; /* buffered_image to enable_2pass_quant */
    unsigned width, height;
    int colour_components, output_components;
    void *rest[256];
};

enum { JPEG_RGB = 2, ROWS_AT_ONCE = 16 };

static struct {
    _Atomic int version; /* 0 until the library is found. It is written last, and then nothing here changes. */
    int size;
    JpegErrors *(*std_error)(JpegErrors *);
    void (*create)(Decompressor *, int version, size_t size), (*destroy)(Decompressor *);
    void (*from_memory)(Decompressor *, const uint8_t *, unsigned long);
    int (*read_header)(Decompressor *, int needs_image), (*start)(Decompressor *), (*finish)(Decompressor *);
    unsigned (*read_rows)(Decompressor *, uint8_t **, unsigned);
} libjpeg;

static void leave_on_error(Decompressor *d) { longjmp(d->errors->escape, 1); }

static void leave_on_warning(Decompressor *d, int level) {
    if (level < 0) leave_on_error(d);
}

static void set_up(Decompressor *d, JpegErrors *errors) {
    memset(d, 0, sizeof *d);
    d->errors = libjpeg.std_error(errors);
    errors->on_error = leave_on_error, errors->on_message = leave_on_warning;
}

/* What the library would have in place of the first of these that is wrong, or 0 if both are right. */
static int objection(int version, int size) {
    Decompressor d;
    JpegErrors errors;
    set_up(&d, &errors);
    if (setjmp(errors.escape)) return errors.parameters[0];
    libjpeg.create(&d, version, (size_t)size);
    libjpeg.destroy(&d);
    return 0;
}

/* Looks among the libraries of a module that is loaded already. Only one thread may call it at a time. */
static int find_libjpeg(const char *module) {
    void *handle = dlopen(module, RTLD_NOW | RTLD_NOLOAD);
#define FIND(field, name) (*(void **)&libjpeg.field = dlsym(handle, name))
    if (!handle || !dlsym(handle, "jpeg_skip_scanlines") /* Only libjpeg-turbo has that. */ ||
        !FIND(std_error, "jpeg_std_error") || !FIND(create, "jpeg_CreateDecompress") ||
        !FIND(destroy, "jpeg_destroy_decompress") || !FIND(from_memory, "jpeg_mem_src") ||
        !FIND(read_header, "jpeg_read_header") || !FIND(start, "jpeg_start_decompress") ||
        !FIND(finish, "jpeg_finish_decompress") || !FIND(read_rows, "jpeg_read_scanlines"))
        return 0;
    int version = objection(0, 0), size = objection(version, 0);
    if (version < 62 || version > 80 || size < 1 || size > (int)sizeof(Decompressor) || objection(version, size)) return 0;
    libjpeg.size = size, libjpeg.version = version;
    return 1;
}

static int read_picture(Decompressor *d, const uint8_t *data, size_t size, int shrink, Picture out) {
    libjpeg.create(d, libjpeg.version, (size_t)libjpeg.size);
    libjpeg.from_memory(d, data, size);
    libjpeg.read_header(d, 1);
    d->colours = JPEG_RGB, d->scale_numerator = 1, d->scale_denominator = (unsigned)shrink;
    libjpeg.start(d);
    if (d->width != (unsigned)out.width || d->height != (unsigned)out.height || d->output_components != 3) return 0;
    for (int y = 0, read; y < out.height; y += read) {
        uint8_t *rows[ROWS_AT_ONCE];
        int count = least(ROWS_AT_ONCE, out.height - y);
        for (int i = 0; i < count; i++) rows[i] = row_of(out, y + i);
        if (!(read = (int)libjpeg.read_rows(d, rows, (unsigned)count))) return 0;
    }
    return libjpeg.finish(d);
}

/* Fills `out`, which has the JPEG's size over `shrink`, rounded up. Returns 0 at any error or warning. */
static int decode_jpeg(const uint8_t *data, size_t size, int shrink, Picture out) {
    Decompressor d;
    JpegErrors errors;
    volatile int done = 0;
    set_up(&d, &errors);
    if (!setjmp(errors.escape)) done = read_picture(&d, data, size, shrink, out);
    libjpeg.destroy(&d);
    return done;
}

#endif
