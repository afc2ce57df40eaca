/* Makes dicts of regular CSV rows. _delimited.pyi has the contract. */
#include "../extension.h"

typedef struct {
    const char *start;
    Py_ssize_t size;
    int escaped; /* It has doubled quotes. */
} Cell;

enum { ROW, OPEN, IRREGULAR };

static inline int is_ending(char c) { return c == '\n' || c == '\r'; }

/* Whether some byte begins a character that is surely no white space. */
static int is_filled(const char *at, Py_ssize_t size) {
    for (Py_ssize_t i = 0; i < size; i++) {
        unsigned char c = (unsigned char)at[i];
        if ((c > ' ' && c < 0x80) || (c >= 0xC3 && c <= 0xE0) || c >= 0xE4) return 1;
    }
    return 0;
}

/* Whether no line has too few separators to be a row. */
static int looks_like_rows(const char *at, const char *end, char separator, Py_ssize_t width) {
    while (at < end) {
        const char *line = at;
        Py_ssize_t count = 0;
        for (; at < end && !is_ending(*at); at++) count += *at == separator;
        if (count < width - 1 && is_filled(line, at - line)) return 0;
        if (at < end) at++;
    }
    return 1;
}

/* Cuts the row at `*place` into exactly `width` cells, and moves `*place` past its line ending. */
static int cut(const char **place, const char *end, char separator, int quoted, Cell *cells, Py_ssize_t width,
               int *multiline) {
    const char *at = *place;
    int filled = 0;
    for (Py_ssize_t count = 0;; at++) {
        if (count == width) return IRREGULAR;
        Cell *cell = &cells[count++];
        *cell = (Cell){at, 0, 0};
        if (quoted && at < end && *at == '"') {
            for (cell->start = ++at;; at += 2, cell->escaped = 1) {
                if (!(at = memchr(at, '"', (size_t)(end - at)))) return OPEN;
                if (at + 1 == end || at[1] != '"') break;
            }
            cell->size = at++ - cell->start;
            size_t size = (size_t)cell->size;
            *multiline |= memchr(cell->start, '\n', size) || memchr(cell->start, '\r', size);
        } else {
            while (at < end && *at != separator && !is_ending(*at)) at++;
            cell->size = at - cell->start;
        }
        filled = filled || is_filled(cell->start, cell->size);
        if (at < end && *at == separator) continue;
        if (count < width || !filled || (at < end && !is_ending(*at))) return IRREGULAR;
        *place = at == end ? at : at + 1 + (*at == '\r' && at + 1 < end && at[1] == '\n');
        return ROW;
    }
}

static int may_equal(const Cell *cell, const char *text, size_t size) {
    if (cell->escaped) return memchr(text, '"', size) != NULL;
    return (size_t)cell->size == size && !memcmp(cell->start, text, size);
}

static PyObject *text_of(const Cell *cell) {
    if (!cell->escaped) return PyUnicode_DecodeUTF8(cell->start, cell->size, NULL);
    char *plain = PyMem_Malloc((size_t)cell->size);
    if (!plain) return PyErr_NoMemory();
    Py_ssize_t size = 0;
    for (Py_ssize_t i = 0; i < cell->size; i += 1 + (cell->start[i] == '"')) plain[size++] = cell->start[i];
    PyObject *text = PyUnicode_DecodeUTF8(plain, size, NULL);
    PyMem_Free(plain);
    return text;
}

static PyObject *sample_of(const Cell *cells, Py_ssize_t width, PyObject *places) {
    PyObject *sample = PyDict_Copy(places), *name, *place;
    for (Py_ssize_t next = 0; sample && PyDict_Next(places, &next, &name, &place);) {
        Py_ssize_t at = PyLong_AsSsize_t(place);
        PyObject *text = 0 <= at && at < width ? text_of(&cells[at]) : PyErr_Format(PyExc_IndexError, "no such cell");
        if (!text || PyDict_SetItem(sample, name, text)) Py_CLEAR(sample);
        Py_XDECREF(text);
    }
    return sample;
}

/* Takes over `item`, which may be NULL. */
static int append(PyObject *list, PyObject *item) {
    int failed = !item || PyList_Append(list, item);
    Py_XDECREF(item);
    return failed;
}

static PyObject *py_rows(PyObject *module, PyObject *args) {
    const char *data, *first;
    char separator;
    int quoted, wary;
    long long key;
    Py_ssize_t size, first_size, width, most;
    PyObject *places, *result = NULL;
    if (!PyArg_ParseTuple(args, "y#LcpnO!z#np", &data, &size, &key, &separator, &quoted, &width, &PyDict_Type, &places,
                          &first, &first_size, &most, &wary))
        return NULL;
    if (width < 1) Py_RETURN_NONE;
    Cell *cells = PyMem_New(Cell, (size_t)width);
    if (!cells) return PyErr_NoMemory();
    PyObject *samples = PyList_New(0), *edges = PyList_New(0);
    places = PyDict_Copy(places); /* No other thread can change the copy. */
    if (!places || !samples || !edges || append(edges, PyLong_FromLongLong(key))) goto done;
    for (const char *at = data, *end = data + size; at < end;) {
        const char *start = at;
        int multiline = 0, found = cut(&at, end, separator, quoted, cells, width, &multiline);
        if (found == OPEN) break;
        if (found == IRREGULAR || (first && may_equal(cells, first, (size_t)first_size)) ||
            (multiline && (at - start > most || (wary && looks_like_rows(start, at, separator, width))))) {
            result = Py_NewRef(Py_None);
            goto done;
        }
        if (append(samples, sample_of(cells, width, places)) || append(edges, PyLong_FromLongLong(key + (at - data))))
            goto done;
    }
    result = PyTuple_Pack(2, samples, edges);
done:
    Py_XDECREF(places);
    Py_XDECREF(samples);
    Py_XDECREF(edges);
    PyMem_Free(cells);
    return result;
}

static PyMethodDef methods[] = {{"rows", py_rows, METH_VARARGS, NULL}, {NULL, NULL, 0, NULL}};

MODULE(_delimited, methods, LAST_SLOTS)
