/* Padding, and the filters that mix a pixel with its neighbours: blurs and sharpness. */
#ifndef SHARDLINE_FILTERS_H
#define SHARDLINE_FILTERS_H

#include "colour.h"
#include "resample.h"

/* As operations.BORDERS. REFLECT does not repeat the edge, and SYMMETRIC does. */
typedef enum { CONSTANT, EDGE, REFLECT, SYMMETRIC } Border;

enum { MOST_TAPS = 255 };

/* The pixel that shows at a place beyond the edge, or -1 for the fill. */
static int showing(int place, int size, Border border) {
    if (place >= 0 && place < size) return place;
    if (border == CONSTANT) return -1;
    if (border == EDGE || size == 1) return place < 0 ? 0 : size - 1;
    int period = border == REFLECT ? 2 * size - 2 : 2 * size, phase = (place % period + period) % period;
    return phase < size ? phase : period - phase - (border == SYMMETRIC);
}

/* `in` goes to (left, top) of `out`. */
static void pad(Picture in, Picture out, int left, int top, Border border, const uint8_t fill[3]) {
    for (int y = 0; y < out.height; y++) {
        int from_y = showing(y - top, in.height, border);
        uint8_t *row = row_of(out, y);
        for (int x = 0; x < out.width; x++) {
            if (x == left && from_y >= 0) {
                memcpy(row + (size_t)x * 3, row_of(in, from_y), (size_t)in.width * 3);
                x += in.width - 1;
                continue;
            }
            int from_x = from_y < 0 ? -1 : showing(x - left, in.width, border);
            memcpy(row + (size_t)x * 3, from_x < 0 ? fill : row_of(in, from_y) + (size_t)from_x * 3, 3);
        }
    }
}

/* Symmetric weights about a pixel. */
typedef struct {
    int radius;
    int16_t weights[MOST_TAPS + 1];
} Kernel;

/* Taps that would round to nothing are left out. */
static Kernel kernel_of(const double *exact, int radius) {
    Kernel kernel = {radius, {0}};
    while (kernel.radius && exact[radius - kernel.radius] < exact[radius] / ONE) kernel.radius--;
    to_fixed_point(kernel.weights, exact + radius - kernel.radius, 2 * kernel.radius + 1);
    return kernel;
}

static Kernel gaussian(double sigma, int taps) {
    double exact[MOST_TAPS];
    int radius = least(taps, MOST_TAPS) / 2;
    for (int i = -radius; i <= radius; i++) exact[i + radius] = exp(-0.5 * (i / sigma) * (i / sigma));
    return kernel_of(exact, radius);
}

/* Pillow's blur: three passes of a box whose end taps count in part, so that the variance is sigma squared. */
static Kernel three_boxes(double sigma) {
    double variance = sigma * sigma / 3, sums[2][MOST_TAPS] = {{1}};
    int whole = least((int)((sqrt(12 * variance + 1) - 1) / 2), MOST_TAPS / 6 - 1), last = 2 * whole + 2;
    double part = (2 * whole + 1) * (3 * variance - whole * (whole + 1)) / (6 * ((whole + 1) * (whole + 1) - variance));
    for (int pass = 0; pass < 3; pass++) {
        double *from = sums[pass % 2], *to = memset(sums[1 - pass % 2], 0, sizeof sums[0]);
        for (int i = 0; i <= pass * last; i++)
            for (int tap = 0; tap <= last; tap++) to[i + tap] += from[i] * (tap % last ? 1 : part);
    }
    return kernel_of(sums[1], 3 * (whole + 1));
}

/* In place. A row is blended with itself, shifted by whole pixels, as rows are with each other. */
static Status blur(Picture picture, const Kernel *across, const Kernel *down, Border border, Buffer *spare) {
    Picture padded = {NULL, picture.width + 2 * across->radius, picture.height + 2 * down->radius};
    size_t pitch = (size_t)padded.width * 3;
    if (!(padded.data = reserve(spare, pitch * (padded.height + 1)))) return NO_MEMORY;
    pad(picture, padded, across->radius, down->radius, border, (const uint8_t[3]){0});
    uint8_t *line = row_of(padded, padded.height);
    for (int y = 0; y < picture.height; y++) {
        blend_rows(line, row_of(padded, y), pitch, pitch, down->weights, 2 * down->radius + 1);
        blend_rows(row_of(picture, y), line, 3, (size_t)picture.width * 3, across->weights, 2 * across->radius + 1);
    }
    return DONE;
}

/* Blends a row with its smoothed self: the mean of 3 x 3 pixels, in which the middle one counts five times. */
VECTORISED void sharpen_row(uint8_t *restrict out, const uint8_t *restrict above, size_t pitch, float factor) {
    const uint8_t *row = above + pitch, *below = row + pitch;
    for (size_t i = 3; i < pitch - 3; i++) {
        uint16_t sum = (uint16_t)(above[i - 3] + above[i] + above[i + 3] + row[i - 3] + 5 * row[i] + row[i + 3] +
                                  below[i - 3] + below[i] + below[i + 3] + 6);
        out[i] = (uint8_t)blended((uint16_t)(sum / 13), row[i], factor);
    }
}

/* The outermost pixels stay as they are. */
static void sharpen(Picture in, Picture out, double factor) {
    memcpy(out.data, in.data, pixels_in(in) * 3);
    for (int y = 1; y < in.height - 1; y++)
        sharpen_row(row_of(out, y), row_of(in, y - 1), (size_t)in.width * 3, (float)factor);
}

#endif
