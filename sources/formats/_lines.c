/* Finds where lines start. _lines.pyi has the contracts. */
#include "../extension.h"

#include <stdint.h>

/* The code unit at `at`, if it is below 256, or else 0. `low` is the place of its low byte. */
static inline int narrow(const char *at, int unit, int low) {
    for (int i = 0; i < unit; i++)
        if (i != low && at[i]) return 0;
    return at[low];
}

/* The offset after the next line ending that something follows, or 0. */
static Py_ssize_t next_start(const char *data, Py_ssize_t size, Py_ssize_t from, int unit, int low, int plain) {
    if (plain) {
        const char *found = from < size - 1 ? memchr(data + from, '\n', (size_t)(size - 1 - from)) : NULL;
        return found ? found - data + 1 : 0;
    }
    for (Py_ssize_t at = from; at + 2 * unit <= size; at += unit) {
        int code = narrow(data + at, unit, low);
        if (code == '\n' || (code == '\r' && narrow(data + at + unit, unit, low) != '\n')) return at + unit;
    }
    return 0;
}

static PyObject *py_starts(PyObject *module, PyObject *args) {
    const char *data;
    Py_ssize_t size, count = 0, room = 0, start = 0;
    int unit, low;
    if (!PyArg_ParseTuple(args, "y#ii", &data, &size, &unit, &low)) return NULL;
    if (unit < 1 || low < 0 || low >= unit) return PyErr_Format(PyExc_ValueError, "not a code unit");
    int plain = unit == 1 && !memchr(data, '\r', (size_t)size);
    int64_t *starts = NULL;
    do {
        if (count == room) {
            int64_t *grown = PyMem_Realloc(starts, (size_t)(room = room ? 4 * room : 1024) * sizeof *starts);
            if (!grown) {
                PyMem_Free(starts);
                return PyErr_NoMemory();
            }
            starts = grown;
        }
        starts[count++] = start;
    } while ((start = next_start(data, size, start, unit, low, plain)));
    PyObject *result = PyBytes_FromStringAndSize((const char *)starts, count * (Py_ssize_t)sizeof *starts);
    PyMem_Free(starts);
    return result;
}

static PyObject *py_all_in_braces(PyObject *module, PyObject *args) {
    const char *data;
    Py_ssize_t size;
    Py_buffer view;
    if (!PyArg_ParseTuple(args, "y#y*", &data, &size, &view)) return NULL;
    const int64_t *edges = view.buf;
    int all = 1;
    for (Py_ssize_t i = 1; all && i < view.len / 8; i++) {
        int64_t first = edges[i - 1] - edges[0], last = edges[i] - edges[0] - 1;
        if (!(all = 0 <= first && first < last && last < size)) break;
        last -= data[last] == '\n';
        last -= last > first && data[last] == '\r';
        all = data[first] == '{' && data[last] == '}';
    }
    PyBuffer_Release(&view);
    return PyBool_FromLong(all);
}

static PyMethodDef methods[] = {
    {"starts", py_starts, METH_VARARGS, NULL},
    {"all_in_braces", py_all_in_braces, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

MODULE(_lines, methods, LAST_SLOTS)
