/* Crop, resize, flip and EXIF orientation of RGB pixels in one go.
 *
 * The weights come from IEEE arithmetic alone and the pixels from integers, so the result is the same on every CPU.
 */
#ifndef SHARDLINE_RESAMPLE_H
#define SHARDLINE_RESAMPLE_H

#include "resample_rows.h"

/* As operations.Filter. The SHARP ones do not antialias. Pillow and torch each round to the nearest pixel in their
 * own way, and torch's older way takes the pixel under the corner. */
typedef enum { LINEAR, CUBIC, SHARP_LINEAR, SHARP_CUBIC, NEAREST, TORCH_NEAREST, TORCH_CORNER } Interpolation;

/* Along one direction: cut `extent` of the `full` pixels from `start`, resize them, keep `size` from `offset`. */
typedef struct {
    int full, start, extent, resized, offset, size;
    int reversed; /* the output runs against the pixels */
    int mirrored; /* the stored pixels run against the upright image */
    int shrink;   /* the pixels at hand are this many times smaller than the stored ones */
    Interpolation interpolation;
} Axis;

typedef struct {
    Axis x, y;
    int transposed;
} Plan;

typedef struct {
    int from, to;
} Span;

static Plan whole_plan(int width, int height) {
    return (Plan){{width, 0, width, width, 0, width, 0, 0, 1, NEAREST},
                  {height, 0, height, height, 0, height, 0, 0, 1, NEAREST}, 0};
}

static Axis mirror(Axis axis, int mirrored) {
    if (mirrored) {
        axis.start = axis.full - axis.start - axis.extent;
        axis.offset = axis.resized - axis.offset - axis.size;
        axis.reversed ^= axis.mirrored = 1;
    }
    return axis;
}

/* A plan for the upright image, turned to run along the stored pixels. */
static Plan as_stored(Plan plan, int turn, int shrink) {
    Axis x = mirror(plan.x, turn == 2 || turn == 3 || turn == 6 || turn == 7);
    Axis y = mirror(plan.y, turn == 3 || turn == 4 || turn == 7 || turn == 8);
    x.shrink = y.shrink = shrink;
    return turn >= 5 ? (Plan){y, x, 1} : (Plan){x, y, 0};
}

static double step(const Axis *axis) { return (double)axis->extent / axis->resized / axis->shrink; }

static double radius(const Axis *axis) {
    double stretch = axis->interpolation <= CUBIC && step(axis) > 1 ? step(axis) : 1;
    return axis->interpolation == CUBIC || axis->interpolation == SHARP_CUBIC ? 2 * stretch : stretch;
}

static double centre(const Axis *axis, int position) {
    return (double)axis->start / axis->shrink + (position + 0.5) * step(axis);
}

static int nearest(const Axis *axis, int position) {
    int upright = axis->mirrored ? axis->resized - 1 - position : position;
    float scale = (float)axis->extent / (float)axis->resized;
    double place = (upright + 0.5) * step(axis);
    if (axis->extent == axis->resized) place = upright;
    else if (axis->interpolation == TORCH_CORNER) place = (float)upright * scale;
    else if (axis->interpolation == TORCH_NEAREST) place = (float)((upright + 0.5) * scale);
    else if (fabs(place - rint(place)) < 1e-6 && upright < 1 << 14) {
        place = step(axis) / 2; /* Between two pixels, the rounding errors of Pillow's running sum decide. */
        for (int i = 0; i < upright; i++) place += step(axis);
    }
    int pixel = least((int)place, axis->extent - 1);
    return axis->start + (axis->mirrored ? axis->extent - 1 - pixel : pixel);
}

/* The pixels whose centres lie within the radius of a resized position, and inside the region. */
static Span reach(const Axis *axis, int position) {
    if (axis->interpolation >= NEAREST) {
        int pixel = nearest(axis, position);
        return (Span){pixel, pixel + 1};
    }
    double middle = centre(axis, position), half = radius(axis);
    int from = axis->start / axis->shrink, to = (axis->start + axis->extent - 1) / axis->shrink + 1;
    return (Span){most((int)(middle - half + 0.5), from), least((int)(middle + half + 0.5), to)};
}

static Span footprint(const Axis *axis) {
    return (Span){reach(axis, axis->offset).from, reach(axis, axis->offset + axis->size - 1).to};
}

/* Keys' cubic convolution, whose slope at 1 is `a`. */
static double cubic(double x, double a) {
    if (x < 1) return ((a + 2) * x - (a + 3)) * x * x + 1;
    return x < 2 ? (((x - 5) * x + 8) * x - 4) * a : 0;
}

static double weight_of(Interpolation interpolation, int pixel, Span span, double middle, double half) {
    double distance = fabs(pixel + 0.5 - middle);
    if (interpolation >= NEAREST) return 1;
    if (interpolation == CUBIC) return cubic(2 * distance / half, -0.5);
    if (interpolation != SHARP_CUBIC) return distance < half ? half - distance : 0;
    double weight = cubic(distance, -0.75); /* Torch repeats the edge, which so gets the weights of what lies beyond. */
    for (int beyond = 1; beyond <= 2; beyond++)
        weight += (pixel == span.from) * cubic(fabs(pixel - beyond + 0.5 - middle), -0.75) +
                  (pixel == span.to - 1) * cubic(fabs(pixel + beyond + 0.5 - middle), -0.75);
    return weight;
}

/* Rounds the running sum, not each weight, so that the weights add up to exactly ONE. */
static void to_fixed_point(int16_t *weights, const double *exact, int count) {
    double total = 0, sum = 0;
    for (int i = 0; i < count; i++) total += exact[i];
    double unit = ONE / total;
    for (int i = 0, given = 0; i < count; i++) {
        sum += exact[i];
        int due = (int)(sum * unit + 0.5);
        weights[i] = (int16_t)(due - given);
        given = due;
    }
}

static size_t padded_size(const Filter *filter) { return ((size_t)filter->size + BATCH - 1) / BATCH * BATCH; }
static int position_of(const Axis *axis, int i) { return axis->offset + (axis->reversed ? axis->size - 1 - i : i); }

/* Source pixels are counted from the start of the footprint. Returns 0 if memory ran out. */
static int make_filter(Filter *filter, const Axis *axis) {
    int origin = footprint(axis).from, longest = 1;
    filter->size = axis->size;
    filter->first = calloc(padded_size(filter), sizeof(int32_t));
    filter->count = calloc(padded_size(filter), sizeof(int32_t));
    if (!filter->first || !filter->count) return 0;
    for (int i = 0; i < axis->size; i++) {
        Span span = reach(axis, position_of(axis, i));
        filter->first[i] = span.from - origin;
        longest = most(longest, filter->count[i] = span.to - span.from);
    }
    filter->stride = (longest + GROUP - 1) / GROUP * GROUP;
    filter->weights = calloc(padded_size(filter) * filter->stride, sizeof(int16_t));
    double *exact = filter->weights ? malloc(longest * sizeof(double)) : NULL, half = radius(axis);
    if (!exact) return 0;
    for (int i = 0; i < axis->size; i++) {
        Span span = {origin + filter->first[i], origin + filter->first[i] + filter->count[i]};
        double middle = centre(axis, position_of(axis, i));
        for (int tap = 0; tap < filter->count[i]; tap++)
            exact[tap] = weight_of(axis->interpolation, span.from + tap, span, middle, half);
        to_fixed_point(filter->weights + (size_t)i * filter->stride, exact, filter->count[i]);
    }
    free(exact);
    return 1;
}

static void free_filter(Filter *filter) {
    free(filter->first);
    free(filter->count);
    free(filter->weights);
    free(filter->spread);
}

/* `pixels` are the stored ones from (left, top) on. Rows are blended first: that pass is the cheaper per pixel. */
static Status resample(const Plan *plan, Picture pixels, int left, int top, uint8_t *out) {
    Filter across = {0}, down = {0};
    Span columns = footprint(&plan->x), rows = footprint(&plan->y);
    if (columns.from < left || rows.from < top || columns.to - left > pixels.width || rows.to - top > pixels.height)
        return WRONG_SHAPE;
    const uint8_t *source = row_of(pixels, rows.from - top) + (size_t)(columns.from - left) * 3;
    size_t bytes = (size_t)(columns.to - columns.from) * 3, pitch = (size_t)pixels.width * 3;
    size_t width = plan->x.size, height = plan->y.size;
    int ready = make_filter(&across, &plan->x) && make_filter(&down, &plan->y) && prepare_columns(&across);
    uint8_t *blended = calloc(bytes + (size_t)across.stride * 3 + 4, 1), *line = malloc((width + BATCH) * 3 + 4);
    ready = ready && blended && line;
    for (size_t y = 0; ready && y < height; y++) {
        blend_rows(blended, source + down.first[y] * pitch, pitch, bytes, down.weights + y * down.stride,
                   down.count[y]);
        blend_columns(line, blended, &across);
        if (plan->transposed)
            for (size_t x = 0; x < width; x++) memcpy(out + (x * height + y) * 3, line + x * 3, 3);
        else memcpy(out + y * width * 3, line, width * 3);
    }
    free(blended);
    free(line);
    free_filter(&across);
    free_filter(&down);
    return ready ? DONE : NO_MEMORY;
}

#endif
