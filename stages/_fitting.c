/* Best fit. Planning an epoch runs it on every sample, which in Python would take 2 us each. */
#include "../sources/extension.h"

#include <stdint.h>

typedef struct {
    int64_t room, number;
} Bin;

/* The first of the sorted bins that does not come before `bin`. */
static Py_ssize_t place_of(const Bin *bins, Py_ssize_t count, Bin bin) {
    Py_ssize_t low = 0;
    while (low < count) {
        Py_ssize_t middle = (low + count) / 2;
        Bin other = bins[middle];
        if (other.room < bin.room || (other.room == bin.room && other.number < bin.number)) low = middle + 1;
        else count = middle;
    }
    return low;
}

static void fit(int64_t *sizes, Py_ssize_t count, int64_t capacity, Bin *bins) {
    Py_ssize_t open = 0;
    int64_t made = 0;
    for (Py_ssize_t i = 0; i < count; i++) {
        Py_ssize_t from = place_of(bins, open, (Bin){sizes[i], 0});
        if (from == open) bins[open++] = (Bin){capacity, made++};
        Bin bin = {bins[from].room - sizes[i], bins[from].number};
        Py_ssize_t to = place_of(bins, from, bin);
        memmove(bins + to + 1, bins + to, (from - to) * sizeof(Bin));
        bins[to] = bin;
        sizes[i] = bin.number;
    }
}

static PyObject *py_fit(PyObject *module, PyObject *args) {
    Py_buffer view;
    long long capacity;
    if (!PyArg_ParseTuple(args, "w*L", &view, &capacity)) return NULL;
    Bin *bins = malloc((view.len / 8 + 1) * sizeof(Bin));
    if (bins) {
        Py_BEGIN_ALLOW_THREADS
        fit(view.buf, view.len / 8, capacity, bins);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&view);
    if (!bins) return PyErr_NoMemory();
    free(bins);
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {{"fit", py_fit, METH_VARARGS, NULL}, {NULL, NULL, 0, NULL}};

MODULE(_fitting, methods, LAST_SLOTS)
