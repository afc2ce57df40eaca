/* Reads many ranges of a file in one call. Unlike a memory map, it cannot crash if the file shrinks. */
#include "../extension.h"

#include <stdint.h>
#include <unistd.h>

static int read_whole(int descriptor, char *into, int64_t start, int64_t size) {
    while (size > 0) {
        ssize_t count = pread(descriptor, into, (size_t)size, (off_t)start);
        if (count < 0 && errno == EINTR) continue;
        if (count <= 0) return 0;
        into += count, start += count, size -= count;
    }
    return 1;
}

static PyObject *py_gather(PyObject *module, PyObject *args) {
    int descriptor, whole = 1;
    Py_buffer starts, out;
    if (!PyArg_ParseTuple(args, "iy*w*", &descriptor, &starts, &out)) return NULL;
    const int64_t *at = starts.buf, count = starts.len / 8, size = count ? out.len / count : 0;
    Py_BEGIN_ALLOW_THREADS
    for (int64_t first = 0, beyond; whole && first < count; first = beyond) {
        for (beyond = first + 1; beyond < count && at[beyond] - at[beyond - 1] == size;) beyond++;
        whole = read_whole(descriptor, (char *)out.buf + first * size, at[first], (beyond - first) * size);
    }
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&starts);
    PyBuffer_Release(&out);
    return PyBool_FromLong(whole);
}

static PyMethodDef methods[] = {{"gather", py_gather, METH_VARARGS, NULL}, {NULL, NULL, 0, NULL}};

MODULE(_gather, methods, LAST_SLOTS)
