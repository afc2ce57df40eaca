/* The two passes of a resize, a row at a time, in portable, AVX2 and NEON forms. Weights sum to ONE. */
#ifndef SHARDLINE_RESAMPLE_ROWS_H
#define SHARDLINE_RESAMPLE_ROWS_H

#include "picture.h"

enum { PRECISION = 14, ONE = 1 << PRECISION, HALF = ONE / 2 };
enum { GROUP = 4 }; /* taps that one 16-byte load serves */
enum { BATCH = 8 }; /* output pixels that one step of the horizontal pass makes */

/* For each output position: its first source pixel, how many it uses, and their weights. */
typedef struct {
    int size;   /* positions; the arrays are padded with zeros to a multiple of BATCH */
    int stride; /* weights per position, padded with zeros to a multiple of GROUP */
    int32_t *first, *count;
    int16_t *weights;
    int32_t *spread; /* the weights in the order that blend_columns_avx2 reads them */
} Filter;

static void blend_rows_portable(uint8_t *restrict out, const uint8_t *restrict rows, size_t pitch, size_t bytes,
                                const int16_t *weights, int count) {
    enum { SPAN = 256 };
    for (size_t at = 0; at < bytes; at += SPAN) {
        size_t span = bytes - at < SPAN ? bytes - at : SPAN;
        int32_t sums[SPAN];
        for (size_t i = 0; i < span; i++) sums[i] = HALF;
        for (int tap = 0; tap < count; tap++)
            for (size_t i = 0; i < span; i++) sums[i] += (int16_t)rows[tap * pitch + at + i] * weights[tap];
        for (size_t i = 0; i < span; i++) out[at + i] = clipped(sums[i] >> PRECISION);
    }
}

static inline void blend_columns_portable(uint8_t *restrict out, const uint8_t *restrict row, const Filter *filter) {
    for (int x = 0; x < filter->size; x++, out += 3) {
        const uint8_t *pixel = row + (size_t)filter->first[x] * 3;
        const int16_t *weights = filter->weights + (size_t)x * filter->stride;
        int32_t red = HALF, green = HALF, blue = HALF;
        for (int tap = 0; tap < filter->count[x]; tap++, pixel += 3) {
            red += pixel[0] * weights[tap];
            green += pixel[1] * weights[tap];
            blue += pixel[2] * weights[tap];
        }
        out[0] = clipped(red >> PRECISION);
        out[1] = clipped(green >> PRECISION);
        out[2] = clipped(blue >> PRECISION);
    }
}

#ifdef HAS_AVX2_KERNELS
AVX2_INLINE __m256i load(const void *p) { return _mm256_loadu_si256((const __m256i *)p); }

AVX2_INLINE __m256i to_bytes(const __m256i sums[4]) {
    return _mm256_packus_epi16(
        _mm256_packs_epi32(_mm256_srai_epi32(sums[0], PRECISION), _mm256_srai_epi32(sums[1], PRECISION)),
        _mm256_packs_epi32(_mm256_srai_epi32(sums[2], PRECISION), _mm256_srai_epi32(sums[3], PRECISION)));
}

static inline int32_t weight_pair(const int16_t *weights) { return (uint16_t)weights[0] + weights[1] * 65536; }

AVX2_INLINE void blend_row_pairs(uint8_t *restrict out, const uint8_t *rows, size_t pitch, size_t bytes,
                                 const int16_t *restrict weights, int count) {
    const __m256i zero = _mm256_setzero_si256(), half = _mm256_set1_epi32(HALF);
    for (size_t next = 0; next < bytes; next += 32) {
        size_t at = next + 32 <= bytes ? next : bytes - 32;
        __m256i sums[4] = {half, half, half, half};
        for (int tap = 0; tap < count; tap += 2) {
            __m256i pair = _mm256_set1_epi32(weight_pair(weights + tap));
            __m256i upper = load(rows + tap * pitch + at);
            __m256i lower = tap + 1 < count ? load(rows + (tap + 1) * pitch + at) : zero;
            __m256i low = _mm256_unpacklo_epi8(upper, lower), high = _mm256_unpackhi_epi8(upper, lower);
            sums[0] = _mm256_add_epi32(sums[0], _mm256_madd_epi16(_mm256_unpacklo_epi8(low, zero), pair));
            sums[1] = _mm256_add_epi32(sums[1], _mm256_madd_epi16(_mm256_unpackhi_epi8(low, zero), pair));
            sums[2] = _mm256_add_epi32(sums[2], _mm256_madd_epi16(_mm256_unpacklo_epi8(high, zero), pair));
            sums[3] = _mm256_add_epi32(sums[3], _mm256_madd_epi16(_mm256_unpackhi_epi8(high, zero), pair));
        }
        _mm256_storeu_si256((__m256i *)(out + at), to_bytes(sums));
    }
}

AVX2 static void blend_rows_avx2(uint8_t *restrict out, const uint8_t *restrict rows, size_t pitch,
                                 size_t bytes, const int16_t *weights, int count) {
    /* A constant count lets the compiler unroll the taps and keep their weights in registers. */
    if (bytes < 32) blend_rows_portable(out, rows, pitch, bytes, weights, count);
    else if (count == 2) blend_row_pairs(out, rows, pitch, bytes, weights, 2);
    else if (count == 3) blend_row_pairs(out, rows, pitch, bytes, weights, 3);
    else if (count == 4) blend_row_pairs(out, rows, pitch, bytes, weights, 4);
    else blend_row_pairs(out, rows, pitch, bytes, weights, count);
}

/* A vector holds pixel x in its low half and x + 4 in its high half, so that packing puts them in order. */
AVX2 static void spread_weights(Filter *filter) {
    int32_t *to = filter->spread;
    for (int batch = 0; batch < filter->size; batch += BATCH)
        for (int x = batch; x < batch + 4; x++)
            for (int tap = 0; tap < filter->stride; tap += 2)
                for (int lane = 0; lane < 8; lane++)
                    *to++ = weight_pair(filter->weights + (size_t)(x + (lane & 4)) * filter->stride + tap);
}

AVX2_INLINE void blend_column_groups(uint8_t *restrict out, const uint8_t *row, const Filter *filter,
                                     int groups) {
#define BOTH_HALVES(...) _mm256_setr_epi8(__VA_ARGS__, __VA_ARGS__)
    const __m256i near = BOTH_HALVES(0, -1, 3, -1, 1, -1, 4, -1, 2, -1, 5, -1, -1, -1, -1, -1);
    const __m256i far = BOTH_HALVES(6, -1, 9, -1, 7, -1, 10, -1, 8, -1, 11, -1, -1, -1, -1, -1);
    const __m256i squeeze = BOTH_HALVES(0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, -1, -1, -1, -1);
    const int32_t *weights = filter->spread, *first = filter->first;
    for (int left = filter->size; left > 0; left -= BATCH, first += BATCH, out += BATCH * 3) {
        __m256i sums[4];
#pragma GCC unroll 4
        for (int x = 0; x < 4; x++) {
            const uint8_t *low = row + (size_t)first[x] * 3, *high = row + (size_t)first[x + 4] * 3;
            __m256i sum = _mm256_set1_epi32(HALF);
            for (int group = 0; group < groups; group++, weights += 16, low += GROUP * 3, high += GROUP * 3) {
                __m256i pixels =
                    _mm256_inserti128_si256(_mm256_castsi128_si256(_mm_loadu_si128((const __m128i *)low)),
                                            _mm_loadu_si128((const __m128i *)high), 1);
                sum = _mm256_add_epi32(sum,
                                       _mm256_madd_epi16(_mm256_shuffle_epi8(pixels, near), load(weights)));
                sum = _mm256_add_epi32(
                    sum, _mm256_madd_epi16(_mm256_shuffle_epi8(pixels, far), load(weights + 8)));
            }
            sums[x] = sum;
        }
        __m256i packed = _mm256_shuffle_epi8(to_bytes(sums), squeeze);
        _mm_storeu_si128((__m128i *)out, _mm256_castsi256_si128(packed));
        _mm_storeu_si128((__m128i *)(out + 12), _mm256_extracti128_si256(packed, 1));
    }
}

AVX2 static void blend_columns_avx2(uint8_t *restrict out, const uint8_t *restrict row,
                                    const Filter *filter) {
    if (filter->stride == GROUP) blend_column_groups(out, row, filter, 1);
    else if (filter->stride == 2 * GROUP) blend_column_groups(out, row, filter, 2);
    else blend_column_groups(out, row, filter, filter->stride / GROUP);
}
#endif

#ifdef HAS_NEON_KERNELS
INLINE uint8x8_t to_bytes(int32x4_t low, int32x4_t high) {
    return vqmovn_u16(vcombine_u16(vqrshrun_n_s32(low, PRECISION), vqrshrun_n_s32(high, PRECISION)));
}

static void blend_rows_neon(uint8_t *restrict out, const uint8_t *restrict rows, size_t pitch, size_t bytes,
                            const int16_t *weights, int count) {
    for (size_t next = 0; next < bytes; next += 16) {
        size_t at = next + 16 <= bytes ? next : bytes - 16;
        int32x4_t a = vdupq_n_s32(0), b = a, c = a, d = a;
        for (int tap = 0; tap < count; tap++) {
            uint8x16_t row = vld1q_u8(rows + tap * pitch + at);
            int16x8_t low = vreinterpretq_s16_u16(vmovl_u8(vget_low_u8(row)));
            int16x8_t high = vreinterpretq_s16_u16(vmovl_high_u8(row));
            a = vmlal_n_s16(a, vget_low_s16(low), weights[tap]), b = vmlal_high_n_s16(b, low, weights[tap]);
            c = vmlal_n_s16(c, vget_low_s16(high), weights[tap]), d = vmlal_high_n_s16(d, high, weights[tap]);
        }
        vst1q_u8(out + at, vcombine_u8(to_bytes(a, b), to_bytes(c, d)));
    }
}

/* Adds four neighbouring pixels, weighted, to the red, green and blue in `sum`. */
INLINE int32x4_t add_group(int32x4_t sum, const uint8_t *pixels, int16x4_t weights) {
    const uint8x16_t near = {0, 255, 1, 255, 2, 255, 255, 255, 3, 255, 4, 255, 5, 255, 255, 255};
    const uint8x16_t far = {6, 255, 7, 255, 8, 255, 255, 255, 9, 255, 10, 255, 11, 255, 255, 255};
    uint8x16_t bytes = vld1q_u8(pixels);
    int16x8_t a = vreinterpretq_s16_u8(vqtbl1q_u8(bytes, near)), b = vreinterpretq_s16_u8(vqtbl1q_u8(bytes, far));
    sum = vmlal_high_lane_s16(vmlal_lane_s16(sum, vget_low_s16(a), weights, 0), a, weights, 1);
    return vmlal_high_lane_s16(vmlal_lane_s16(sum, vget_low_s16(b), weights, 2), b, weights, 3);
}

static void blend_columns_neon(uint8_t *restrict out, const uint8_t *restrict row, const Filter *filter) {
    const uint8x8_t squeeze = {0, 1, 2, 4, 5, 6, 255, 255};
    for (int x = 0; x < filter->size; x += 2, out += 6) {
        int32x4_t sums[2] = {vdupq_n_s32(0), vdupq_n_s32(0)};
        for (int tap = 0; tap < filter->stride; tap += GROUP)
            for (int i = 0; i < 2; i++)
                sums[i] = add_group(sums[i], row + (size_t)(filter->first[x + i] + tap) * 3,
                                    vld1_s16(filter->weights + (size_t)(x + i) * filter->stride + tap));
        vst1_u8(out, vtbl1_u8(to_bytes(sums[0], sums[1]), squeeze));
    }
}
#endif

/* The weighted sum of `count` rows that lie `pitch` bytes apart. */
static void blend_rows(uint8_t *out, const uint8_t *rows, size_t pitch, size_t bytes, const int16_t *weights,
                       int count) {
#if defined(HAS_AVX2_KERNELS)
    if (__builtin_cpu_supports("avx2")) blend_rows_avx2(out, rows, pitch, bytes, weights, count);
    else
#elif defined(HAS_NEON_KERNELS)
    if (bytes >= 16) blend_rows_neon(out, rows, pitch, bytes, weights, count);
    else
#endif
        blend_rows_portable(out, rows, pitch, bytes, weights, count);
}

/* Makes a filter ready for blend_columns. Returns 0 if memory ran out. */
static int prepare_columns(Filter *filter) {
#ifdef HAS_AVX2_KERNELS
    if (!__builtin_cpu_supports("avx2")) return 1;
    filter->spread = aligned_alloc(32, ((size_t)filter->size + BATCH) * filter->stride * 8);
    if (!filter->spread) return 0;
    spread_weights(filter);
#endif
    return 1;
}

/* Reads up to stride * 3 + 4 bytes past the row, and writes up to BATCH * 3 + 4 bytes past the output. */
static void blend_columns(uint8_t *out, const uint8_t *row, const Filter *filter) {
#if defined(HAS_AVX2_KERNELS)
    (filter->spread ? blend_columns_avx2 : blend_columns_portable)(out, row, filter);
#elif defined(HAS_NEON_KERNELS)
    blend_columns_neon(out, row, filter);
#else
    blend_columns_portable(out, row, filter);
#endif
}

#endif
