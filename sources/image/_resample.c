/* Crop, bilinear resize, pad, flip and EXIF orientation of RGB pixels in one go, without the GIL.
 *
 * The filter is a triangle that widens with the reduction. Its weights come from IEEE arithmetic alone
 * and the pixels from integers, so the result is the same on every CPU.
 */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "resample_rows.h"

enum { LONGEST = 1 << 28 };

/* One direction of a geometry.Box, turned to run along the stored pixels. */
typedef struct {
    int full, start, extent, resized, offset, size;
    int reversed; /* the output runs against the stored pixels */
    int antialias;
    int shrink; /* the pixels at hand are this many times smaller than the stored ones */
} Axis;

typedef struct {
    Axis x, y;
    int transposed;
} Plan;

typedef struct {
    int from, to;
} Span;

static int settle(Axis *axis, int mirrored) {
    if (axis->full > LONGEST || axis->start < 0 || axis->extent < 1 || axis->full < axis->extent ||
        axis->start > axis->full - axis->extent || axis->resized < 1 || axis->resized > LONGEST ||
        axis->size < 1 || axis->size > LONGEST || axis->offset < -LONGEST || axis->offset > LONGEST)
        return 0;
    if (mirrored) {
        axis->start = axis->full - axis->start - axis->extent;
        axis->offset = axis->resized - axis->offset - axis->size;
        axis->reversed ^= 1;
    }
    return 1;
}

/* A converter for "O&", from (box, width, height, orientation, antialias). */
static int to_plan(PyObject *tuple, void *address) {
    Axis x = {.shrink = 1}, y = {.shrink = 1};
    int turn;
    if (!PyArg_Parse(tuple, "((iiiipiiiiii)iiip)", &x.start, &y.start, &x.extent, &y.extent, &x.reversed,
                     &x.resized, &y.resized, &x.offset, &y.offset, &x.size, &y.size, &x.full, &y.full, &turn,
                     &x.antialias))
        return 0;
    y.antialias = x.antialias;
    if (!settle(&x, turn == 2 || turn == 3 || turn == 6 || turn == 7) ||
        !settle(&y, turn == 3 || turn == 4 || turn == 7 || turn == 8)) {
        PyErr_SetString(PyExc_ValueError, "the box does not fit the image");
        return 0;
    }
    *(Plan *)address = turn >= 5 ? (Plan){y, x, 1} : (Plan){x, y, 0};
    return 1;
}

static double step(const Axis *axis) { return (double)axis->extent / axis->resized / axis->shrink; }
static double radius(const Axis *axis) { return axis->antialias && step(axis) > 1 ? step(axis) : 1; }

static double centre(const Axis *axis, int position) {
    return (double)axis->start / axis->shrink + (position + 0.5) * step(axis);
}

/* The pixels whose centres lie within the radius of a resized position, and inside the region. */
static Span reach(const Axis *axis, int position) {
    double middle = centre(axis, position), half = radius(axis);
    Span span = {(int)(middle - half + 0.5), (int)(middle + half + 0.5)};
    int from = axis->start / axis->shrink, to = (axis->start + axis->extent - 1) / axis->shrink + 1;
    return (Span){span.from < from ? from : span.from, span.to > to ? to : span.to};
}

static int inside(const Axis *axis, int position) {
    return position < 0 ? 0 : position < axis->resized ? position : axis->resized - 1;
}

static Span footprint(const Axis *axis) {
    return (Span){reach(axis, inside(axis, axis->offset)).from,
                  reach(axis, inside(axis, axis->offset + axis->size - 1)).to};
}

static double triangle(int pixel, double middle, double half) {
    double height = half - fabs(pixel + 0.5 - middle);
    return height > 0 ? height : 0;
}

/* Rounds the running sum, not each weight, so that the weights add up to exactly ONE. */
static void weigh(int16_t *weights, Span span, double middle, double half) {
    double total = 0, sum = 0;
    for (int pixel = span.from; pixel < span.to; pixel++) total += triangle(pixel, middle, half);
    double unit = ONE / total;
    for (int pixel = span.from, given = 0; pixel < span.to; pixel++) {
        sum += triangle(pixel, middle, half);
        int due = (int)(sum * unit + 0.5);
        *weights++ = (int16_t)(due - given);
        given = due;
    }
}

static size_t padded_size(const Filter *filter) { return ((size_t)filter->size + BATCH - 1) / BATCH * BATCH; }

/* Source pixels are counted from the start of the footprint. Returns 0 if memory ran out. */
static int make_filter(Filter *filter, const Axis *axis) {
    int origin = footprint(axis).from, most = 1;
    filter->size = axis->size;
    filter->first = calloc(padded_size(filter), sizeof(int32_t));
    filter->count = calloc(padded_size(filter), sizeof(int32_t));
    if (!filter->first || !filter->count) return 0;
    for (int i = 0; i < axis->size; i++) {
        int position = axis->offset + (axis->reversed ? axis->size - 1 - i : i);
        if (position != inside(axis, position)) continue;
        Span span = reach(axis, position);
        filter->first[i] = span.from - origin;
        filter->count[i] = span.to - span.from;
        if (filter->count[i] > most) most = filter->count[i];
    }
    filter->stride = (most + GROUP - 1) / GROUP * GROUP;
    filter->weights = calloc(padded_size(filter) * filter->stride, sizeof(int16_t));
    if (!filter->weights) return 0;
    for (int i = 0; i < axis->size; i++) {
        int position = axis->offset + (axis->reversed ? axis->size - 1 - i : i);
        Span span = {origin + filter->first[i], origin + filter->first[i] + filter->count[i]};
        if (filter->count[i])
            weigh(filter->weights + (size_t)i * filter->stride, span, centre(axis, position), radius(axis));
    }
    return 1;
}

static void free_filter(Filter *filter) {
    free(filter->first);
    free(filter->count);
    free(filter->weights);
    free(filter->spread);
}

static int has_avx2(void) {
#ifdef HAS_AVX2_KERNELS
    return __builtin_cpu_supports("avx2");
#else
    return 0;
#endif
}

/* `source` is the footprint's first pixel. Rows are blended first: that pass is the cheaper per pixel. */
static int resample(const Plan *plan, const uint8_t *source, size_t pitch, uint8_t *out, int portable) {
    Filter across = {0}, down = {0};
    Span columns = footprint(&plan->x);
    size_t bytes = (size_t)(columns.to - columns.from) * 3, width = plan->x.size, height = plan->y.size;
    int ready = make_filter(&across, &plan->x) && make_filter(&down, &plan->y);
    uint8_t *blended = calloc(bytes + (size_t)across.stride * 3 + 4, 1);
    uint8_t *line = malloc((width + BATCH) * 3 + 4);
    ready = ready && blended && line;
    void (*vertical)(uint8_t *, const uint8_t *, size_t, size_t, const int16_t *, int) = blend_rows;
    void (*horizontal)(uint8_t *, const uint8_t *, const Filter *) = blend_columns;
#ifdef HAS_AVX2_KERNELS
    void *spread;
    if (ready && !portable && has_avx2() &&
        !posix_memalign(&spread, 32, padded_size(&across) * across.stride * 8)) {
        across.spread = spread;
        spread_weights(&across);
        vertical = blend_rows_avx2;
        horizontal = blend_columns_avx2;
    }
#endif
    for (size_t y = 0; ready && y < height; y++) {
        vertical(blended, source + down.first[y] * pitch, pitch, bytes, down.weights + y * down.stride,
                 down.count[y]);
        horizontal(line, blended, &across);
        if (plan->transposed)
            for (size_t x = 0; x < width; x++) memcpy(out + (x * height + y) * 3, line + x * 3, 3);
        else memcpy(out + y * width * 3, line, width * 3);
    }
    free(blended);
    free(line);
    free_filter(&across);
    free_filter(&down);
    return ready;
}

static int set_shrink(Plan *plan, int shrink) {
    if (shrink < 1 || shrink > 8) {
        PyErr_SetString(PyExc_ValueError, "shrink must be from 1 to 8");
        return 0;
    }
    plan->x.shrink = plan->y.shrink = shrink;
    return 1;
}

static PyObject *py_footprint(PyObject *module, PyObject *args) {
    Plan plan;
    int shrink;
    if (!PyArg_ParseTuple(args, "O&i", to_plan, &plan, &shrink) || !set_shrink(&plan, shrink)) return NULL;
    Span x = footprint(&plan.x), y = footprint(&plan.y);
    return Py_BuildValue("iiii", x.from * shrink, y.from * shrink, x.to * shrink, y.to * shrink);
}

static PyObject *resample_checked(const Plan *plan, const Py_buffer *pixels, int left, int top,
                                  Py_buffer *out, int portable) {
    Span x = footprint(&plan->x), y = footprint(&plan->y);
    if (pixels->ndim != 3 || pixels->itemsize != 1 || pixels->shape[2] != 3)
        return PyErr_Format(PyExc_ValueError, "the pixels must be bytes of shape (height, width, 3)");
    if (left < 0 || top < 0 || x.from < left || y.from < top || x.to - left > pixels->shape[1] ||
        y.to - top > pixels->shape[0])
        return PyErr_Format(PyExc_ValueError, "the pixels do not cover the box");
    if (out->len != (int64_t)plan->x.size * plan->y.size * 3)
        return PyErr_Format(PyExc_ValueError, "the output does not have the box's size");
    size_t pitch = (size_t)pixels->shape[1] * 3;
    const uint8_t *source =
        (const uint8_t *)pixels->buf + (y.from - top) * pitch + (size_t)(x.from - left) * 3;
    int done;
    Py_BEGIN_ALLOW_THREADS
    done = resample(plan, source, pitch, out->buf, portable);
    Py_END_ALLOW_THREADS
    return done ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

static PyObject *py_resample(PyObject *module, PyObject *args) {
    Plan plan;
    PyObject *array, *result = NULL;
    Py_buffer pixels, out;
    int shrink, left, top, portable = 0;
    if (!PyArg_ParseTuple(args, "O&iOiiw*|p", to_plan, &plan, &shrink, &array, &left, &top, &out, &portable))
        return NULL;
    if (set_shrink(&plan, shrink) && PyObject_GetBuffer(array, &pixels, PyBUF_ND) == 0) {
        result = resample_checked(&plan, &pixels, left / shrink, top / shrink, &out, portable);
        PyBuffer_Release(&pixels);
    }
    PyBuffer_Release(&out);
    return result;
}

static PyObject *py_has_avx2(PyObject *module, PyObject *unused) { return PyBool_FromLong(has_avx2()); }

static PyMethodDef methods[] = {
    {"footprint", py_footprint, METH_VARARGS, NULL},
    {"resample", py_resample, METH_VARARGS, NULL},
    {"has_avx2", py_has_avx2, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_resample", .m_methods = methods};

PyMODINIT_FUNC PyInit__resample(void) { return PyModuleDef_Init(&definition); }
