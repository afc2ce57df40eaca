/* Decodes and transforms many images in one call, which gives up the GIL once. _transform.pyi has the interface.
 *
 *   draw.h      a program and a seed become actions      encoded.h   bytes become pixels: jpeg_cut.h, libjpeg.h
 *   actions.h   carries them out, with the kernels in resample.h, colour.h, filters.h, warp.h and floats.h
 */
#include "../../extension.h"

#include "encoded.h"

typedef struct {
    const double *program;
    uint64_t salt;
    Py_buffer out;
    Output first; /* for the first image */
    Scaling scaling;
} View;

/* A late ERASE action that is left for the device. */
typedef struct Patch {
    struct Patch *next;
    Py_ssize_t image;
    int view, left, top, width, height, channels;
    float values[];
} Patch;

typedef struct {
    Py_buffer bytes;
    Source decoded; /* Without pixels, the bytes are a file. */
    Status status;
} Input;

typedef struct {
    View *views;
    Draw *draws;
    int view_count, decodes_jpeg;
    Canvas canvas;
    Buffer stream, pixels;
    Patch *patches, **last_patch;
} Task;

static Status keep_patches(Task *task, Py_ssize_t image, int view) {
    const Draw *drawn = &task->draws[view];
    for (const Action *action = drawn->actions; action < drawn->actions + drawn->count; action++) {
        if (!is_late(action)) continue;
        const double *v = action->values;
        int channels = task->views[view].first.channels;
        size_t plane = (size_t)v[2] * (size_t)v[3];
        Patch *patch = malloc(sizeof(Patch) + plane * channels * sizeof(float));
        if (!patch) return NO_MEMORY;
        *patch = (Patch){NULL, image, view, (int)v[0], (int)v[1], (int)v[2], (int)v[3], channels};
        paint(patch->values, patch->width, plane, channels, action);
        *task->last_patch = patch, task->last_patch = &patch->next;
    }
    return DONE;
}

static Status draw_views(Task *task, const Source *source, uint64_t seed) {
    Status status = DONE;
    for (int n = 0; n < task->view_count && status == DONE; n++)
        status = draw(&task->draws[n], task->views[n].program, source->width, source->height, seed ^ task->views[n].salt);
    return status;
}

static Status transform(Task *task, const Input *input, Py_ssize_t image, uint64_t seed) {
    Source source = input->decoded;
    const uint8_t *data = input->bytes.buf;
    size_t size = (size_t)input->bytes.len;
    if (!source.pixels.data && (open_encoded(&source, data, size) || (!source.pixels.data && !task->decodes_jpeg) ||
                                (double)pixels_in(source.pixels) > task->canvas.most_pixels))
        return UNDECODED;
    Status status = draw_views(task, &source, seed);
    if (status == DONE && !source.pixels.data)
        status = decode_under(&source, data, size, task->draws, task->view_count, &task->stream, &task->pixels);
    for (int n = 0; n < task->view_count && status == DONE; n++) {
        const View *view = &task->views[n];
        Output out = view->first;
        out.data = (char *)out.data + image * (view->out.len / view->out.shape[0]);
        status = render(&task->canvas, &source, &task->draws[n], out);
        if (status == DONE && !out.scaling) status = keep_patches(task, image, n);
    }
    return status;
}

static int wrong(const char *what) { return PyErr_SetString(PyExc_ValueError, what), 0; }

static int to_scaling(PyObject *pair, void *address) {
    Scaling *by = address;
    return PyArg_Parse(pair, "((fff)(fff))", by->scale, by->scale + 1, by->scale + 2, by->shift, by->shift + 1,
                       by->shift + 2);
}

static int to_program(PyObject *bytes, void *address) {
    if (!PyBytes_Check(bytes) || PyBytes_Size(bytes) < 3 * (Py_ssize_t)sizeof(double)) return wrong("not a program");
    const double *program = *(const double **)address = (const double *)PyBytes_AsString(bytes);
    return program[1] * sizeof(double) == PyBytes_Size(bytes) || wrong("not a program");
}

/* Without `images`, only the program and the salt are read. */
static int read_view(View *view, PyObject *tuple, Py_ssize_t images) {
    PyObject *array, *scaling;
    unsigned long long salt;
    if (!PyArg_ParseTuple(tuple, "O&K|OO", to_program, &view->program, &salt, &array, &scaling)) return 0;
    view->salt = salt;
    if (!images) return 1;
    if (PyTuple_Size(tuple) != 4) return wrong("a view needs an output");
    int floats = scaling != Py_None;
    if ((floats && !to_scaling(scaling, &view->scaling)) || PyObject_GetBuffer(array, &view->out, PyBUF_CONTIG) < 0)
        return 0;
    const Py_ssize_t *shape = view->out.shape;
    if (view->out.ndim != 4 || shape[0] != images || view->out.itemsize != (floats ? 4 : 1))
        return wrong("the output does not fit the images");
    view->first = floats ? (Output){view->out.buf, (int)shape[3], (int)shape[2], (int)shape[1], &view->scaling}
                         : (Output){view->out.buf, (int)shape[2], (int)shape[1], (int)shape[3], NULL};
    return view->first.channels == 1 || view->first.channels == 3 || wrong("the output needs 1 or 3 channels");
}

static int begin_task(Task *task, PyObject *views, Py_ssize_t images) {
    int count = (int)PyTuple_Size(views);
    task->views = calloc(count + 1, sizeof(View)), task->draws = malloc((count + 1) * sizeof(Draw));
    task->last_patch = &task->patches;
    if (!task->views || !task->draws) return PyErr_NoMemory(), 0;
    for (task->view_count = count; count--;)
        if (!read_view(&task->views[count], PyTuple_GetItem(views, count), images)) return 0;
    return 1;
}

static void end_task(Task *task) {
    for (int n = 0; n < task->view_count; n++) PyBuffer_Release(&task->views[n].out);
    for (Patch *patch = task->patches, *next; patch; patch = next) next = patch->next, free(patch);
    free(task->views), free(task->draws), free(task->stream.data), free(task->pixels.data);
    free_canvas(&task->canvas);
}

static int read_input(Input *input, PyObject *item) {
    if (!PyTuple_Check(item)) return PyObject_GetBuffer(item, &input->bytes, PyBUF_SIMPLE) == 0;
    Source *source = &input->decoded;
    PyObject *array;
    if (!PyArg_ParseTuple(item, "Oiiii", &array, &source->width, &source->height, &source->orientation, &source->shrink) ||
        PyObject_GetBuffer(array, &input->bytes, PyBUF_ND) < 0)
        return 0;
    const Py_ssize_t *shape = input->bytes.shape;
    if (input->bytes.ndim != 3 || input->bytes.itemsize != 1 || shape[2] != 3 || source->shrink < 1 || !input->bytes.len)
        return wrong("the pixels must be bytes of shape (height, width, 3)");
    source->pixels = (Picture){input->bytes.buf, (int)shape[1], (int)shape[0]};
    return 1;
}

/* Appends `item`, and gives up the reference to it. Clears the list if that fails. */
static void append(PyObject **list, PyObject *item) {
    if (!item || PyList_Append(*list, item) < 0) Py_CLEAR(*list);
    Py_XDECREF(item);
}

static PyObject *outcome(const Task *task, const Input *inputs, Py_ssize_t count) {
    PyObject *undone = PyList_New(0), *patches = PyList_New(0);
    for (Py_ssize_t image = 0; undone && image < count; image++)
        if (inputs[image].status != DONE) append(&undone, Py_BuildValue("ni", image, inputs[image].status));
    for (const Patch *p = task->patches; undone && patches && p; p = p->next)
        append(&patches, Py_BuildValue("niiiiiy#", p->image, p->view, p->left, p->top, p->width, p->height, p->values,
                                       (Py_ssize_t)sizeof(float) * p->width * p->height * p->channels));
    return Py_BuildValue("NN", undone, patches);
}

static PyObject *py_run(PyObject *module, PyObject *args) {
    PyObject *views, *images, *result = NULL;
    Py_buffer seeds;
    Task task = {0};
    if (!PyArg_ParseTuple(args, "O!O!y*dp", &PyTuple_Type, &views, &PyTuple_Type, &images, &seeds,
                          &task.canvas.most_pixels, &task.decodes_jpeg))
        return NULL;
    task.decodes_jpeg &= libjpeg.version != 0;
    Py_ssize_t count = PyTuple_Size(images), read = 0;
    Input *inputs = calloc(count + 1, sizeof(Input));
    if (!inputs) PyErr_NoMemory();
    else if (seeds.len != count * 8) wrong("each image needs a seed");
    else if (begin_task(&task, views, count)) {
        while (read < count && read_input(&inputs[read], PyTuple_GetItem(images, read))) read++;
        if (read == count) {
            Py_BEGIN_ALLOW_THREADS
            for (Py_ssize_t image = 0; image < count; image++)
                inputs[image].status = transform(&task, &inputs[image], image, ((const uint64_t *)seeds.buf)[image]);
            Py_END_ALLOW_THREADS
            result = outcome(&task, inputs, count);
        }
    }
    for (Py_ssize_t image = 0; inputs && image < count; image++) PyBuffer_Release(&inputs[image].bytes);
    free(inputs);
    end_task(&task);
    PyBuffer_Release(&seeds);
    return result;
}

static PyObject *described(const Draw *drawn) {
    PyObject *actions = PyList_New(0);
    for (const Action *action = drawn->actions; actions && action < drawn->actions + drawn->count; action++)
        append(&actions, Py_BuildValue("iy#", action->kind, action->values, (Py_ssize_t)sizeof action->values));
    return Py_BuildValue("iiN", drawn->width, drawn->height, actions);
}

static PyObject *py_draw(PyObject *module, PyObject *args) {
    PyObject *views, *result = NULL;
    Source source = {0};
    unsigned long long seed;
    Task task = {0};
    if (PyArg_ParseTuple(args, "O!iiK", &PyTuple_Type, &views, &source.width, &source.height, &seed) &&
        begin_task(&task, views, 0)) {
        Status status = draw_views(&task, &source, seed);
        PyObject *draws = PyList_New(0);
        for (int n = 0; draws && status == DONE && n < task.view_count; n++) append(&draws, described(&task.draws[n]));
        result = Py_BuildValue("iiN", status, status ? 1 : shrink_for(&source, task.draws, task.view_count), draws);
    }
    end_task(&task);
    return result;
}

static PyObject *py_normalize(PyObject *module, PyObject *args) {
    Py_buffer in, out;
    Py_ssize_t pixels;
    Scaling by;
    int from_planes, to_planes;
    if (!PyArg_ParseTuple(args, "y*w*nO&pp", &in, &out, &pixels, to_scaling, &by, &from_planes, &to_planes)) return NULL;
    int fits = pixels > 0 && in.len % (3 * pixels) == 0 && out.len == in.len * 4 && to_planes >= from_planes;
    Py_BEGIN_ALLOW_THREADS
    for (Py_ssize_t at = 0; fits && at < in.len; at += 3 * pixels) {
        const uint8_t *from = (const uint8_t *)in.buf + at;
        float *to = (float *)out.buf + at;
        if (!to_planes) scale_pixels(to, from, pixels, &by);
        else if (!from_planes) scale_to_planes(to, from, pixels, 3, &by);
        else for (int c = 0; c < 3; c++) scale_plane(to + c * pixels, from + c * pixels, pixels, by.scale[c], by.shift[c]);
    }
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&in), PyBuffer_Release(&out);
    return fits || wrong("the output does not fit the images") ? Py_NewRef(Py_None) : NULL;
}

static PyObject *py_cut(PyObject *module, PyObject *args) {
    Py_buffer data, room;
    Rectangle r;
    int margin;
    if (!PyArg_ParseTuple(args, "y*(iiii)iw*", &data, &r.left, &r.top, &r.right, &r.bottom, &margin, &room)) return NULL;
    size_t size = 0;
    if (r.left >= 0 && r.left < r.right && r.right < 1 << 17 && r.top >= 0 && r.top < r.bottom && r.bottom < 1 << 17 &&
        margin >= 0 && margin <= 8) {
        Cutter cutter = {.data = data.buf, .end = (const uint8_t *)data.buf + data.len};
        size = cut(&cutter, &r, margin, 1, room.buf, (size_t)room.len);
    }
    PyBuffer_Release(&data), PyBuffer_Release(&room);
    if (!size) Py_RETURN_NONE;
    return Py_BuildValue("niiii", (Py_ssize_t)size, r.left, r.top, r.right - r.left, r.bottom - r.top);
}

static PyObject *py_find_libjpeg(PyObject *module, PyObject *args) {
    const char *path;
    if (!PyArg_ParseTuple(args, "y", &path)) return NULL;
    LOCK(module);
    if (!libjpeg.version) find_libjpeg(path);
    UNLOCK();
    return PyBool_FromLong(libjpeg.version);
}

static int prepare(PyObject *module) {
    static int done; /* A second import must not write to tables that are in use. */
    if (!done++) prepare_warps(), prepare_noise();
#define AS_WORD(name) #name " "
    return PyModule_AddStringConstant(module, "KINDS", EACH_KIND(AS_WORD));
}

static PyMethodDef methods[] = {
    {"run", py_run, METH_VARARGS, NULL},
    {"draw", py_draw, METH_VARARGS, NULL},
    {"normalize", py_normalize, METH_VARARGS, NULL},
    {"cut", py_cut, METH_VARARGS, NULL},
    {"find_libjpeg", py_find_libjpeg, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

MODULE(_transform, methods, {Py_mod_exec, prepare}, LAST_SLOTS)
