/* Reads many small files while the interpreter's lock is released once, not four times for each. */

#include "../extension.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#ifdef __APPLE__
#define st_mtim st_mtimespec
#endif

enum { AT_ONCE = 16 }; /* files that are open together, so that a disk can work on all of them */

typedef struct {
    const char *path;
    char *data;
    Py_ssize_t size;
    long long changed;
    int descriptor, whole;
} File;

static void begin(File *file) {
    /* Without O_NONBLOCK, a pipe that has taken the file's place would hang. */
    file->descriptor = open(file->path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
#ifdef POSIX_FADV_WILLNEED
    if (file->descriptor >= 0) posix_fadvise(file->descriptor, 0, 0, POSIX_FADV_WILLNEED);
#endif
}

static void finish(File *file) {
    if (file->descriptor < 0) return;
    Py_ssize_t done = 0;
    while (done < file->size) {
        Py_ssize_t left = file->size - done;
        ssize_t count = read(file->descriptor, file->data + done, (size_t)(left < 1 << 30 ? left : 1 << 30));
        if (count > 0) done += count;
        else if (count == 0 || errno != EINTR) break;
    }
    struct stat about;
    file->whole = done == file->size && fstat(file->descriptor, &about) == 0 && about.st_size == file->size &&
                  about.st_mtim.tv_sec * 1000000000ULL + about.st_mtim.tv_nsec == (unsigned long long)file->changed;
    close(file->descriptor);
}

static PyObject *read_files(PyObject *module, PyObject *wanted) {
    (void)module;
    PyObject *held = PySequence_Tuple(wanted);
    if (!held) return NULL;
    Py_ssize_t count = PyTuple_Size(held);
    File *files = PyMem_Calloc((size_t)count + 1, sizeof(File));
    PyObject *contents = files ? PyList_New(count) : PyErr_NoMemory();
    for (Py_ssize_t n = 0; contents && n < count; n++) {
        File *file = &files[n];
        PyObject *data = NULL;
        if (PyArg_ParseTuple(PyTuple_GetItem(held, n), "ynK", &file->path, &file->size, &file->changed))
            data = PyBytes_FromStringAndSize(NULL, file->size);
        if (data) {
            file->data = PyBytes_AsString(data);
            PyList_SetItem(contents, n, data);
        } else {
            Py_CLEAR(contents);
        }
    }
    if (contents) {
        Py_BEGIN_ALLOW_THREADS
        for (Py_ssize_t n = 0; n < count + AT_ONCE; n++) {
            if (n >= AT_ONCE) finish(&files[n - AT_ONCE]);
            if (n < count) begin(&files[n]);
        }
        Py_END_ALLOW_THREADS
        for (Py_ssize_t n = 0; n < count; n++)
            if (!files[n].whole) PyList_SetItem(contents, n, Py_NewRef(Py_None));
    }
    PyMem_Free(files);
    Py_DECREF(held);
    return contents;
}

static PyMethodDef methods[] = {{"read_files", read_files, METH_O, NULL}, {NULL, NULL, 0, NULL}};

MODULE(_whole, methods, LAST_SLOTS)
