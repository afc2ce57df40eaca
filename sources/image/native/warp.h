/* Affine transforms: rotation, shear and translation. */
#ifndef SHARDLINE_WARP_H
#define SHARDLINE_WARP_H

#include "filters.h"

/* Pillow repeats the image's edge, and fills where a pixel's centre falls outside. Torch reads black beyond the
 * edge, and then, if it `fades`, blends with the fill by how much of the pixel lies outside. */
typedef struct {
    Interpolation interpolation;
    int torch, fades;
    uint8_t fill[3];
} Sampling;

enum { PHASES = 256, MARGIN = 3 };
enum { ROW_SHIFT = 7, WARP_SHIFT = 2 * PRECISION - ROW_SHIFT }; /* The sums stay within 32 bits. */

/* The weights of four neighbours, for each place between the middle two. */
static int16_t phase_weights[2][PHASES][GROUP];

static void prepare_warps(void) {
    for (int phase = 0; phase < PHASES; phase++) {
        double x = (double)phase / PHASES;
        to_fixed_point(phase_weights[0][phase], (double[]){0, 1 - x, x, 0}, GROUP);
        to_fixed_point(phase_weights[1][phase],
                       (double[]){cubic(1 + x, -1), cubic(x, -1), cubic(1 - x, -1), cubic(2 - x, -1)}, GROUP);
    }
}

/* The weighted sum of 4 x 4 pixels, as red, green and blue from the lowest byte up. */
typedef uint32_t Sampler(const uint8_t *corner, size_t pitch, const int16_t *across, const int16_t *down, int bias);

INLINE uint32_t sample_portable(const uint8_t *corner, size_t pitch, const int16_t *across, const int16_t *down,
                                int bias) {
    uint32_t pixel = 0;
    for (int c = 0; c < 3; c++) {
        int32_t sum = bias;
        for (int y = 0; y < GROUP; y++) {
            int32_t row = 0;
            for (int x = 0; x < GROUP; x++) row += corner[y * pitch + x * 3 + c] * across[x];
            sum += (row >> ROW_SHIFT) * down[y];
        }
        pixel |= (uint32_t)clipped(sum >> WARP_SHIFT) << 8 * c;
    }
    return pixel;
}

#if defined(HAS_AVX2_KERNELS)
AVX2_INLINE uint32_t sample_avx2(const uint8_t *corner, size_t pitch, const int16_t *across, const int16_t *down,
                                 int bias) {
    const __m256i near = BOTH_HALVES(0, -1, 3, -1, 1, -1, 4, -1, 2, -1, 5, -1, -1, -1, -1, -1);
    const __m256i far = BOTH_HALVES(6, -1, 9, -1, 7, -1, 10, -1, 8, -1, 11, -1, -1, -1, -1, -1);
    int32_t pairs[2];
    memcpy(pairs, across, sizeof pairs);
    __m256i sum = _mm256_setzero_si256();
    __m256i weights = _mm256_castsi128_si256(_mm_cvtepi16_epi32(_mm_loadl_epi64((const __m128i *)down)));
    for (int y = 0; y < GROUP; y += 2, corner += 2 * pitch) {
        __m256i rows = _mm256_inserti128_si256(_mm256_castsi128_si256(_mm_loadu_si128((const __m128i *)corner)),
                                               _mm_loadu_si128((const __m128i *)(corner + pitch)), 1);
        rows = _mm256_add_epi32(_mm256_madd_epi16(_mm256_shuffle_epi8(rows, near), _mm256_set1_epi32(pairs[0])),
                                _mm256_madd_epi16(_mm256_shuffle_epi8(rows, far), _mm256_set1_epi32(pairs[1])));
        __m256i own = _mm256_permutevar8x32_epi32(weights, _mm256_setr_epi32(y, y, y, y, y + 1, y + 1, y + 1, y + 1));
        sum = _mm256_add_epi32(sum, _mm256_mullo_epi32(_mm256_srai_epi32(rows, ROW_SHIFT), own));
    }
    __m128i total = _mm_add_epi32(_mm256_castsi256_si128(sum), _mm256_extracti128_si256(sum, 1));
    total = _mm_srai_epi32(_mm_add_epi32(total, _mm_set1_epi32(bias)), WARP_SHIFT);
    total = _mm_packs_epi32(total, total);
    return (uint32_t)_mm_cvtsi128_si32(_mm_packus_epi16(total, total));
}
#elif defined(HAS_NEON_KERNELS)
INLINE uint32_t sample_neon(const uint8_t *corner, size_t pitch, const int16_t *across, const int16_t *down,
                            int bias) {
    int32x4_t sum = vdupq_n_s32(bias);
    for (int y = 0; y < GROUP; y++)
        sum = vmlaq_n_s32(sum, vshrq_n_s32(add_group(vdupq_n_s32(0), corner + y * pitch, vld1_s16(across)), ROW_SHIFT),
                          down[y]);
    uint16x4_t narrow = vqmovun_s32(vshrq_n_s32(sum, WARP_SHIFT));
    return vget_lane_u32(vreinterpret_u32_u8(vqmovn_u16(vcombine_u16(narrow, narrow))), 0);
}
#endif

/* Places are in fixed point, with 32 bits after it. */
static int64_t fixed(double value) { return (int64_t)floor(fmin(fmax(value, -1e9), 1e9) * 0x1p32 + 0.5); }

/* The share of a pixel about this place that lies inside the image. */
static double share_inside(int64_t place, int size) {
    return fmin(fmin((double)place * 0x1p-32, size - (double)place * 0x1p-32) + 0.5, 1);
}

/* `padded` has a MARGIN around the input. */
INLINE void interpolate_with(Sampler *sample, Picture padded, Picture out, const double m[6], Sampling how) {
    int16_t (*weights)[GROUP] = phase_weights[how.interpolation == CUBIC];
    int width = padded.width - 2 * MARGIN, height = padded.height - 2 * MARGIN;
    const int64_t half = (int64_t)1 << 31, beyond = how.torch ? half : 0;
    const int64_t to_corner = (MARGIN - 1) * 2 * half - half + half / PHASES;
    uint64_t across = ((uint64_t)width << 32) + 2 * beyond, down = ((uint64_t)height << 32) + 2 * beyond;
    uint64_t step_x = fixed(m[0]), step_y = fixed(m[3]);
    int bias = how.torch ? 1 << (WARP_SHIFT - 1) : 1 << (WARP_SHIFT - 6); /* Pillow rounds down. */
    for (int row = 0; row < out.height; row++) {
        uint64_t x = fixed(m[0] / 2 + m[1] * (row + 0.5) + m[2]), y = fixed(m[3] / 2 + m[4] * (row + 0.5) + m[5]);
        uint8_t *to = row_of(out, row);
        for (int column = 0; column < out.width; column++, x += step_x, y += step_y, to += 3) {
            if (x + beyond >= across || y + beyond >= down) {
                memcpy(to, how.fill, 3);
                continue;
            }
            uint64_t left = x + to_corner, top = y + to_corner;
            uint32_t pixel = sample(row_of(padded, (int)(top >> 32)) + (left >> 32) * 3, (size_t)padded.width * 3,
                                    weights[left >> 24 & 255], weights[top >> 24 & 255], bias);
            to[0] = (uint8_t)pixel, to[1] = (uint8_t)(pixel >> 8), to[2] = (uint8_t)(pixel >> 16);
            if (how.fades && (x - half >= across - 4 * half || y - half >= down - 4 * half || width < 2 || height < 2)) {
                double share = share_inside((int64_t)x, width) * share_inside((int64_t)y, height);
                for (int c = 0; c < 3; c++) to[c] = clipped((int)((to[c] - how.fill[c]) * share + how.fill[c] + 0.5));
            }
        }
    }
}

#ifdef HAS_AVX2_KERNELS
AVX2 static void interpolate_avx2(Picture padded, Picture out, const double m[6], Sampling how) {
    interpolate_with(sample_avx2, padded, out, m, how);
}
#endif

/* Pillow steps with 16 bits after the point, and that decides between two pixels that are equally near. */
static int64_t fixed_as(double value, int torch) { return torch ? fixed(value) : (fixed(value) + 32768) & -65536; }

static void take_nearest(Picture in, Picture out, const double m[6], Sampling how) {
    uint64_t x = fixed_as(m[2] + m[0] / 2 + m[1] / 2, how.torch), y = fixed_as(m[5] + m[3] / 2 + m[4] / 2, how.torch);
    uint64_t step_x = fixed_as(m[0], how.torch), step_y = fixed_as(m[3], how.torch);
    uint8_t *to = out.data;
    for (int row = 0; row < out.height; row++, x += fixed_as(m[1], how.torch), y += fixed_as(m[4], how.torch))
        for (uint64_t column = 0, at_x = x, at_y = y; column < (uint64_t)out.width;
             column++, at_x += step_x, at_y += step_y, to += 3) {
            int inside = at_x >> 32 < (uint64_t)in.width && at_y >> 32 < (uint64_t)in.height;
            memcpy(to, inside ? row_of(in, (int)(at_y >> 32)) + (at_x >> 32) * 3 : how.fill, 3);
        }
}

/* `m` takes a place in the output to one in the input. Pixels' centres are at the halves. */
static Status warp(Picture in, Picture out, const double m[6], Sampling how, Buffer *spare) {
    if (how.interpolation >= NEAREST) {
        take_nearest(in, out, m, how);
        return DONE;
    }
    Picture padded = {NULL, in.width + 2 * MARGIN, in.height + 2 * MARGIN};
    if (!(padded.data = reserve(spare, pixels_in(padded) * 3))) return NO_MEMORY;
    pad(in, padded, MARGIN, MARGIN, how.torch ? CONSTANT : EDGE, (const uint8_t[3]){0});
#if defined(HAS_AVX2_KERNELS)
    if (__builtin_cpu_supports("avx2")) interpolate_avx2(padded, out, m, how);
    else interpolate_with(sample_portable, padded, out, m, how);
#elif defined(HAS_NEON_KERNELS)
    interpolate_with(sample_neon, padded, out, m, how);
#else
    interpolate_with(sample_portable, padded, out, m, how);
#endif
    return DONE;
}

#endif
