/* The closing steps, which work in floating point: normalising, and erasing with noise. */
#ifndef SHARDLINE_FLOATS_H
#define SHARDLINE_FLOATS_H

#include "draw.h"

/* A value becomes value * scale + shift, rounded after each step, as on the device. */
typedef struct {
    float scale[3], shift[3];
} Scaling;

VECTORISED void scale_plane(float *restrict out, const uint8_t *restrict in, size_t count, float scale, float shift) {
    for (size_t i = 0; i < count; i++) out[i] = in[i] * scale + shift;
}

/* From RGB pixels to one plane for each of the first `channels`. */
static void scale_to_planes(float *out, const uint8_t *pixels, size_t total, int channels, const Scaling *by) {
    Strip strip;
    const uint8_t *planes[] = {strip.red, strip.green, strip.blue};
    for (size_t at = 0; at < total; at += STRIP) {
        int count = strip_length(total - at);
        split(&strip, pixels + at * 3, count);
        for (int c = 0; c < channels; c++) scale_plane(out + c * total + at, planes[c], count, by->scale[c], by->shift[c]);
    }
}

/* From RGB pixels to RGB pixels. */
VECTORISED void scale_pixels(float *restrict out, const uint8_t *restrict in, size_t total, const Scaling *by) {
    float scale[3 * STRIP], shift[3 * STRIP];
    for (int i = 0; i < 3 * STRIP; i++) scale[i] = by->scale[i % 3], shift[i] = by->shift[i % 3];
    for (size_t at = 0; at < total; at += STRIP, in += 3 * STRIP, out += 3 * STRIP)
        for (int i = 0, count = 3 * strip_length(total - at); i < count; i++) out[i] = in[i] * scale[i] + shift[i];
}

/* As operations.Paint. */
typedef enum { NO_NOISE, COLOUR_NOISE, PIXEL_NOISE } Noise;

/* Equally likely values of a standard normal distribution. */
enum { QUANTILE_BITS = 12, QUANTILES = 1 << QUANTILE_BITS };
static float quantiles[QUANTILES];

static void prepare_noise(void) {
    double x = 0;
    for (int i = QUANTILES / 2; i < QUANTILES; i++) {
        for (int step = 0; step < 6; step++) /* Newton's method, from the quantile before */
            x -= (erfc(-x / sqrt(2)) / 2 - (i + 0.5) / QUANTILES) * sqrt(360 * RADIANS) * exp(x * x / 2);
        quantiles[i] = (float)x, quantiles[QUANTILES - 1 - i] = (float)-x;
    }
}

/* Whether an action erases after the image has become floats. */
static int is_late(const Action *action) { return action->kind == ERASE && action->values[5]; }

/* Writes a late ERASE action's patch. Its rows lie `pitch` floats apart, and its channels `plane`. */
static void paint(float *corner, size_t pitch, size_t plane, int channels, const Action *action) {
    const double *v = action->values;
    uint64_t state = (uint64_t)v[4], bits = 0;
    for (int c = 0, unused = 0; c < channels; c++) {
        float mean = (float)v[7 + c], deviation = (float)v[10 + c];
        if (v[6] == COLOUR_NOISE) mean += deviation * quantiles[next_bits(&state) % QUANTILES];
        for (int y = 0; y < (int)v[3]; y++) {
            float *row = corner + c * plane + y * pitch;
            for (int x = 0, width = (int)v[2], noisy = v[6] == PIXEL_NOISE; x < width; x++) {
                if (noisy && !unused--) bits = next_bits(&state), unused = 64 / QUANTILE_BITS - 1;
                row[x] = noisy ? mean + deviation * quantiles[bits % QUANTILES] : mean;
                bits >>= QUANTILE_BITS;
            }
        }
    }
}

#endif
