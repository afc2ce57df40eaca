/* What all the kernels share: pixels, memory for them, and the choice of instructions. */
#ifndef SHARDLINE_PICTURE_H
#define SHARDLINE_PICTURE_H

#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))

/* Every kernel gives the same bytes in all its forms. SHARDLINE_PORTABLE builds the plain ones, to test that. */
#if defined(__x86_64__) && defined(__GNUC__) && !defined(SHARDLINE_PORTABLE)
#include <immintrin.h>
#define HAS_AVX2_KERNELS 1
#define AVX2 __attribute__((target("avx2")))
#define AVX2_INLINE static inline __attribute__((target("avx2"), always_inline))
#elif defined(__aarch64__) && !defined(SHARDLINE_PORTABLE)
#include <arm_neon.h>
#define HAS_NEON_KERNELS 1
#endif

/* Marks a function whose loops are written for the compiler to vectorise: with NEON on ARM, and on x86 with
 * AVX2 or SSE2, whichever the processor has. */
#if defined(HAS_AVX2_KERNELS) && defined(__GLIBC__)
#define VECTORISED __attribute__((target_clones("avx2", "default"))) static
#else
#define VECTORISED __attribute__((noinline)) static
#endif

/* What became of an image. */
typedef enum { DONE, UNDECODED, TOO_SMALL, TOO_LARGE, NO_MEMORY, WRONG_SHAPE } Status;

enum { LONGEST = 1 << 28 }; /* side of an image */
enum { SLACK = 64 };        /* bytes that a kernel may read past the end of a Buffer */
enum { STRIP = 256 };       /* pixels whose channels are taken apart at a time */

/* RGB bytes, row after row. */
typedef struct {
    uint8_t *data;
    int width, height;
} Picture;

typedef struct {
    int left, top, right, bottom;
} Rectangle;

/* Memory that is reused from one image to the next. */
typedef struct {
    uint8_t *data;
    size_t size;
} Buffer;

/* At least `size` bytes, whose content is not kept, or NULL. */
static uint8_t *reserve(Buffer *buffer, size_t size) {
    if (!buffer->data || buffer->size < size) {
        free(buffer->data);
        buffer->data = malloc((buffer->size = size + size / 4) + SLACK);
    }
    return buffer->data;
}

INLINE size_t pixels_in(Picture picture) { return (size_t)picture.width * picture.height; }
INLINE uint8_t *row_of(Picture picture, int y) { return picture.data + (size_t)y * picture.width * 3; }
INLINE int least(int a, int b) { return a < b ? a : b; }
INLINE int most(int a, int b) { return a > b ? a : b; }
INLINE uint8_t clipped(int value) { return (uint8_t)least(most(value, 0), 255); }

typedef struct {
    uint8_t red[STRIP], green[STRIP], blue[STRIP];
} Strip;

INLINE int strip_length(size_t left) { return left < STRIP ? (int)left : STRIP; }

VECTORISED void split(Strip *restrict strip, const uint8_t *restrict pixels, size_t count) {
    for (size_t i = 0; i < count; i++)
        strip->red[i] = pixels[3 * i], strip->green[i] = pixels[3 * i + 1], strip->blue[i] = pixels[3 * i + 2];
}

VECTORISED void join(uint8_t *restrict pixels, const Strip *restrict strip, size_t count) {
    for (size_t i = 0; i < count; i++)
        pixels[3 * i] = strip->red[i], pixels[3 * i + 1] = strip->green[i], pixels[3 * i + 2] = strip->blue[i];
}

#endif
