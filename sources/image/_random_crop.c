/* Draws a random resized crop. It is in C because it runs for every image with the GIL held. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <math.h>
#include <stdint.h>

enum { ATTEMPTS = 10 };

/* The n-th call gives hashing.uniform(hashing.spread(seed, n)). */
static double uniform(uint64_t *state) {
    uint64_t z = *state += 0x9E3779B97F4A7C15u;
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9u;
    z = (z ^ z >> 27) * 0x94D049BB133111EBu;
    return (double)((z ^ z >> 31) >> 11) * 0x1p-53;
}

static PyObject *region(double left, double top, double width, double height, int heads) {
    return Py_BuildValue("iiiiO", (int)left, (int)top, (int)width, (int)height, heads ? Py_True : Py_False);
}

static PyObject *py_draw(PyObject *module, PyObject *args) {
    int width, height;
    unsigned long long seed;
    double least, most, narrowest, widest;
    if (!PyArg_ParseTuple(args, "iiK(dd)(dd)", &width, &height, &seed, &least, &most, &narrowest, &widest))
        return NULL;
    if (width < 1 || height < 1 || !(narrowest > 0 && widest >= narrowest))
        return PyErr_Format(PyExc_ValueError, "cannot crop an image of %d x %d at this ratio", width, height);
    uint64_t state = seed;
    int heads = uniform(&state) < 0.5;
    double low = log(narrowest), high = log(widest);
    for (int attempt = 0; attempt < ATTEMPTS; attempt++) {
        double area = (double)width * height * (least + (most - least) * uniform(&state));
        double ratio = exp(low + (high - low) * uniform(&state));
        double w = rint(sqrt(area * ratio)), h = rint(sqrt(area / ratio));
        if (w >= 1 && w <= width && h >= 1 && h <= height) {
            double left = uniform(&state) * (width - w + 1);
            return region(left, uniform(&state) * (height - h + 1), w, h, heads);
        }
    }
    /* Nothing fitted: take the largest central region whose ratio is allowed. */
    double w = width, h = height;
    if (w / h < narrowest) h = fmax(1, rint(w / narrowest));
    else if (w / h > widest) w = fmax(1, rint(h * widest));
    return region((width - w) / 2, (height - h) / 2, w, h, heads);
}

static PyMethodDef methods[] = {{"draw", py_draw, METH_VARARGS, NULL}, {NULL, NULL, 0, NULL}};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_random_crop",
                                        .m_methods = methods};

PyMODINIT_FUNC PyInit__random_crop(void) { return PyModuleDef_Init(&definition); }
