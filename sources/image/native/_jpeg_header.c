/* A JPEG's size and orientation, and whether it is whole, without decoding it. */
#include "../../extension.h"

#include "jpeg_header.h"

static PyObject *describe(const uint8_t *data, size_t size) {
    if (!is_jpeg(data, size)) Py_RETURN_NONE;
    Header header;
    const char *fault = read_header(data, size, &header);
    if (fault) return PyErr_Format(PyExc_ValueError, "%s", fault);
    int turned = header.orientation >= 5;
    int whole = has_end_marker(header.scan.body + header.scan.size, data + size);
    return Py_BuildValue("iiiiO", turned ? header.height : header.width,
                         turned ? header.width : header.height, header.orientation, header.components,
                         whole ? Py_True : Py_False);
}

static PyObject *py_read(PyObject *module, PyObject *argument) {
    Py_buffer data;
    if (PyObject_GetBuffer(argument, &data, PyBUF_SIMPLE) < 0) return NULL;
    PyObject *result = describe(data.buf, (size_t)data.len);
    PyBuffer_Release(&data);
    return result;
}

static PyMethodDef methods[] = {{"read", py_read, METH_O, NULL}, {NULL, NULL, 0, NULL}};

MODULE(_jpeg_header, methods, LAST_SLOTS)
