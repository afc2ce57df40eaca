/* Changes to each pixel's colour, in place. Where Pillow and torchvision's tensors differ, `torch` chooses. */
#ifndef SHARDLINE_COLOUR_H
#define SHARDLINE_COLOUR_H

#include "picture.h"

/* What each value of each channel becomes. Successive changes are composed in one table. */
typedef struct {
    uint8_t of[3][256];
} Table;

static void clear_table(Table *table) {
    for (int i = 0; i < 3 * 256; i++) table->of[i / 256][i % 256] = (uint8_t)i;
}

static void compose(Table *table, int channel, const uint8_t next[256]) {
    for (int i = 0; i < 256; i++) table->of[channel][i] = next[table->of[channel][i]];
}

#ifdef HAS_AVX2_KERNELS
/* One table for all channels, as 16 look-ups of 16 entries. Returns the bytes done. */
AVX2 static size_t look_up_avx2(uint8_t *bytes, size_t count, const uint8_t table[256]) {
    size_t at = 0;
    for (; at + 32 <= count; at += 32) {
        __m256i values = _mm256_loadu_si256((__m256i *)(bytes + at)), found = _mm256_setzero_si256();
#pragma GCC unroll 16
        for (int part = 0; part < 16; part++) {
            /* Values outside this part get their top bit set, for which the look-up gives 0. */
            __m256i index = _mm256_adds_epu8(values, _mm256_set1_epi8(0x70));
            __m256i entries = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)(table + 16 * part)));
            found = _mm256_or_si256(found, _mm256_shuffle_epi8(entries, index));
            values = _mm256_sub_epi8(values, _mm256_set1_epi8(16));
        }
        _mm256_storeu_si256((__m256i *)(bytes + at), found);
    }
    return at;
}
#endif

static void look_up(Picture picture, const Table *table) {
    size_t bytes = pixels_in(picture) * 3, at = 0;
    uint8_t *restrict data = picture.data;
#if defined(HAS_AVX2_KERNELS)
    if (__builtin_cpu_supports("avx2") && !memcmp(table->of, table->of + 1, 512))
        at = look_up_avx2(data, bytes / 96 * 96, table->of[0]);
#elif defined(HAS_NEON_KERNELS)
    for (; at + 48 <= bytes; at += 48) {
        uint8x16x3_t pixels = vld3q_u8(data + at);
        for (int c = 0; c < 3; c++) {
            uint8x16_t index = pixels.val[c];
            for (int part = 0; part < 4; part++, index = vsubq_u8(index, vdupq_n_u8(64)))
                pixels.val[c] = vqtbx4q_u8(pixels.val[c], vld1q_u8_x4(table->of[c] + 64 * part), index);
        }
        vst3q_u8(data + at, pixels);
    }
#endif
    for (; at < bytes; at += 3)
        for (int c = 0; c < 3; c++) data[at + c] = table->of[c][data[at + c]];
}

/* How often each value would occur in each channel if the table were applied. */
static void count_values(Picture picture, const Table *table, int64_t counts[3][256]) {
    int64_t stored[3][256] = {{0}};
    for (const uint8_t *at = picture.data, *end = at + pixels_in(picture) * 3; at < end; at += 3)
        stored[0][at[0]]++, stored[1][at[1]]++, stored[2][at[2]]++;
    memset(counts, 0, sizeof stored);
    for (int c = 0; c < 3; c++)
        for (int i = 0; i < 256; i++) counts[c][table->of[c][i]] += stored[c][i];
}

/* Composes the table with autocontrast, or with histogram equalisation. */
static void spread_values(Picture picture, Table *table, int equalize) {
    int64_t counts[3][256];
    count_values(picture, table, counts);
    for (int c = 0; c < 3; c++) {
        int low = 0, high = 255;
        while (!counts[c][low]) low++;
        while (!counts[c][high]) high--;
        int64_t step = ((int64_t)pixels_in(picture) - counts[c][high]) / 255, below = step / 2;
        if (low == high || (equalize && !step)) continue;
        uint8_t next[256];
        double scale = 255.0 / (high - low);
        for (int i = 0; i < 256; below += counts[c][i++])
            next[i] = clipped(equalize ? (int)fmin((double)(below / step), 255) : (int)(i * scale - low * scale));
        compose(table, c, next);
    }
}

/* From `base` towards `value`, and beyond it if the factor is over 1. Both libraries round down. */
INLINE int blended(float base, float value, float factor) {
    float result = base + factor * (value - base);
    result = result > 0 ? result : 0;
    return (int)(result < 255 ? result : 255);
}

/* ITU-R 601 luma. Pillow rounds it. Torch rounds down, with weights that sum to a little under 1. */
INLINE int luma(int red, int green, int blue, int torch) {
    return (red * (torch ? 19589 : 19595) + green * 38470 + blue * 7471 + (torch ? 0 : 32768)) >> 16;
}

VECTORISED int sum_luma(const Strip *strip, int count, int torch) {
    int sum = 0;
    for (int i = 0; i < count; i++) sum += luma(strip->red[i], strip->green[i], strip->blue[i], torch);
    return sum;
}

static float mean_luma(Picture picture, int torch) {
    Strip strip;
    double sum = 0;
    for (size_t at = 0, total = pixels_in(picture); at < total; at += STRIP) {
        split(&strip, picture.data + at * 3, strip_length(total - at));
        sum += sum_luma(&strip, strip_length(total - at), torch);
    }
    double mean = sum / (double)pixels_in(picture);
    return (float)(torch ? mean : floor(mean + 0.5));
}

VECTORISED void saturate(Strip *strip, int count, float factor, int torch) {
    for (int i = 0; i < count; i++) {
        float grey = (float)luma(strip->red[i], strip->green[i], strip->blue[i], torch);
        strip->red[i] = (uint8_t)blended(grey, strip->red[i], factor);
        strip->green[i] = (uint8_t)blended(grey, strip->green[i], factor);
        strip->blue[i] = (uint8_t)blended(grey, strip->blue[i], factor);
    }
}

/* How far a channel lies below the brightest, from 0 to 1, given the hue's distance from its own in sixths. */
INLINE float dimming(float sixths) {
    float around = fabsf(sixths), distance = around < 6 - around ? around : 6 - around;
    distance = distance > 1 ? distance - 1 : 0;
    return distance < 1 ? distance : 1;
}

/* Pillow keeps hue and saturation in 8 bits, and has 256 hues for the shift but 255 for the circle. */
INLINE void shift_hue_as(Strip *strip, int count, float turns, const int torch) {
    int steps = (int)(turns * 255);
    for (int i = 0; i < count; i++) {
        float red = strip->red[i], green = strip->green[i], blue = strip->blue[i];
        float high = red > green ? red : green, low = red < green ? red : green;
        high = high > blue ? high : blue, low = low < blue ? low : blue;
        float chroma = high - low, divisor = chroma > 1 ? chroma : 1, hue;
        float angle = red == high ? green - blue : green == high ? blue - red + 2 * chroma : red - green + 4 * chroma;
        angle += angle < 0 ? 6 * chroma : 0;
        if (torch) {
            hue = angle / divisor + 6 * turns;
            hue += hue < 0 ? 6.0f : hue >= 6 ? -6.0f : 0.0f;
        } else {
            hue = (float)(((int)(angle * 42.5f / divisor) + steps) & 255) * (6.0f / 255);
            chroma = (float)(int)(chroma * 255 / (high > 1 ? high : 1)) * high * (1.0f / 255);
        }
        float scale = torch ? 255.999f / 255 : 1, half = torch ? 0 : 0.5f;
        strip->red[i] = (uint8_t)(int)((high - chroma * dimming(hue)) * scale + half);
        strip->green[i] = (uint8_t)(int)((high - chroma * dimming(hue - 2)) * scale + half);
        strip->blue[i] = (uint8_t)(int)((high - chroma * dimming(hue - 4)) * scale + half);
    }
}

VECTORISED void shift_hue(Strip *strip, int count, float turns, int torch) {
    if (torch) shift_hue_as(strip, count, turns, 1);
    else shift_hue_as(strip, count, turns, 0);
}

static void by_strips(Picture picture, void (*change)(Strip *, int, float, int), double amount, int torch) {
    Strip strip;
    for (size_t at = 0, total = pixels_in(picture); at < total; at += STRIP) {
        int count = strip_length(total - at);
        split(&strip, picture.data + at * 3, count);
        change(&strip, count, (float)amount, torch);
        join(picture.data + at * 3, &strip, count);
    }
}

#endif
