/* SplitMix64's finaliser over an array. It runs for every chunk, where NumPy's ten calls would cost 30 us. */
#include "extension.h"

#include <stdint.h>

static PyObject *py_mix(PyObject *module, PyObject *args) {
    Py_buffer view;
    unsigned long long factor, offset;
    if (!PyArg_ParseTuple(args, "w*KK", &view, &factor, &offset)) return NULL;
    uint64_t *values = view.buf;
    for (Py_ssize_t i = 0; i < view.len / 8; i++) {
        uint64_t z = values[i] * factor + offset;
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9u;
        z = (z ^ z >> 27) * 0x94D049BB133111EBu;
        values[i] = z ^ z >> 31;
    }
    PyBuffer_Release(&view);
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {{"mix", py_mix, METH_VARARGS, NULL}, {NULL, NULL, 0, NULL}};

MODULE(_mixing, methods, LAST_SLOTS)
