/* The tar reader's hot path: headers to members, and members to samples. _scan.pyi has the contracts.
 *
 * A walk gives up the GIL at most twice, whatever the number of members: once to follow the headers in a
 * file, and once, when the bytes objects have been allocated, to fill the large ones. */

#include "../extension.h"

#include "walk.h"

enum { KEY, FIELD, VALUE, START, DATA, SIZE, MEMBER_LENGTH };

/* Less work than this is not worth the wait to get the GIL back. */
enum { WORTH_RELEASING = 128 << 10, KNOWN_FIELDS = 16 };

static PyObject *key_name, *url_name;

/* A string, and its own bytes if it is ASCII. Otherwise their length is -1. */
typedef struct {
    PyObject *string;
    Text ascii;
} Known;

/* How names become keys and fields. Repeated ones share an object. */
typedef struct {
    PyObject *rule, *wanted;
    Text path; /* From a global header. */
    Known key, fields[KNOWN_FIELDS];
    int count;
} Naming;

static PyObject *decode(Text text) {
    return PyUnicode_DecodeUTF8((const char *)text.at, (Py_ssize_t)text.length, "surrogateescape");
}

/* Takes over `string`, which was made from `text` and may be NULL. */
static Known known(PyObject *string, Text text) {
    uint8_t bits = 0;
    for (int64_t i = 0; i < text.length; i++) bits |= text.at[i];
    if (!string || bits >= 0x80) return (Known){string, {NULL, -1}};
    return (Known){string, {(const uint8_t *)PyUnicode_AsUTF8AndSize(string, NULL), text.length}};
}

static bool spells(const Known *name, Text text) {
    return name->string && name->ascii.length == text.length && !memcmp(name->ascii.at, text.at, (size_t)text.length);
}

static PyObject *field_of(Naming *naming, Text text) {
    for (int i = 0; i < naming->count; i++)
        if (spells(&naming->fields[i], text)) return Py_NewRef(naming->fields[i].string);
    PyObject *field = decode(text);
    for (int64_t i = 0; field && i < text.length; i++) {
        if (text.at[i] < 0x80 && (text.at[i] < 'A' || text.at[i] > 'Z')) continue;
        PyObject *lower = PyObject_CallMethod(field, "lower", NULL);
        Py_DECREF(field);
        field = lower;
        break;
    }
    if (field && naming->count < KNOWN_FIELDS) {
        /* Python 3.12 never frees an interned string, and only short names are sure to be few. */
        if (text.length <= 8) PyUnicode_InternInPlace(&field);
        naming->fields[naming->count++] = known(Py_NewRef(field), text);
    }
    return field;
}

static void forget(Naming *naming) {
    Py_XDECREF(naming->key.string);
    for (int i = 0; i < naming->count; i++) Py_DECREF(naming->fields[i].string);
}

/* Gives 1 with new references, or 0 if the name belongs to no sample, or -1 on an exception. */
static int split(Naming *naming, Text name, PyObject **key, PyObject **field) {
    if (naming->rule != Py_None) {
        PyObject *pair = PyObject_CallFunction(naming->rule, "N", decode(name));
        if (pair && PyList_Check(pair)) { /* Another thread could take the names out of a list. */
            PyObject *list = pair;
            pair = PyList_AsTuple(list);
            Py_DECREF(list);
        }
        if (!pair) return -1;
        int found = pair == Py_None ? 0 : PyArg_Parse(pair, "(UU)", key, field) ? 1 : -1;
        if (found > 0) {
            Py_INCREF(*key);
            Py_INCREF(*field);
        }
        Py_DECREF(pair);
        return found;
    }
    Text stem = {name.at, key_length(name)};
    if (stem.length < 0) return 0;
    if (!spells(&naming->key, stem)) {
        Py_XDECREF(naming->key.string);
        naming->key = known(decode(stem), stem);
        if (!naming->key.string) return -1;
    }
    if (!(*field = field_of(naming, (Text){name.at + stem.length + 1, name.length - stem.length - 1})))
        return -1;
    *key = Py_NewRef(naming->key.string);
    return 1;
}

static Text name_of(const Walk *w, const Entry *e, Text path, uint8_t joined[static 256]) {
    const uint8_t *header = w->bytes + e->header;
    if (e->name.length >= 0) return (Text){w->bytes + e->name.at, e->name.length};
    if (path.length) return path;
    int64_t length = until_nul(header, 100);
    /* GNU's magic differs, and GNU keeps times where the prefix would be. */
    if (!header[PREFIX_AT] || memcmp(header + MAGIC_AT, "ustar", 6)) return (Text){header, length};
    int64_t prefix = until_nul(header + PREFIX_AT, 155);
    memcpy(joined, header + PREFIX_AT, (size_t)prefix);
    joined[prefix] = '/';
    memcpy(joined + prefix + 1, header, (size_t)length);
    return (Text){joined, prefix + 1 + length};
}

/* The entry's content, or None. A large one is left for `deliver` to fill. */
static PyObject *value_of(const Walk *w, Entry *e, const Naming *naming, PyObject *field) {
    int wanted = w->keep && naming->wanted != Py_None ? PySet_Contains(naming->wanted, field) : w->keep;
    if (wanted <= 0) return wanted ? NULL : Py_NewRef(Py_None);
    if (e->content >= 0 && e->size <= SMALL)
        return PyBytes_FromStringAndSize((const char *)w->bytes + e->content, (Py_ssize_t)e->size);
    PyObject *value = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)e->size);
    if (value) e->target = PyBytes_AsString(value);
    return value;
}

/* Steals the items, any of which may be NULL. */
static PyObject *new_member(PyObject *items[MEMBER_LENGTH]) {
    bool whole = true;
    for (int i = 0; i < MEMBER_LENGTH; i++) whole = whole && items[i];
    PyObject *member =
        whole ? PyTuple_Pack(MEMBER_LENGTH, items[0], items[1], items[2], items[3], items[4], items[5]) : NULL;
    for (int i = 0; i < MEMBER_LENGTH; i++) Py_XDECREF(items[i]);
    if (member) PyObject_GC_UnTrack(member); /* It holds no containers, so the collector need not look. */
    return member;
}

static PyObject *collect(Walk *w, Naming *naming, int64_t *loaded, int64_t *deferred) {
    PyObject *members = PyList_New(0), *key, *field;
    uint8_t joined[256];
    for (int64_t i = 0; members && i < w->count; i++) {
        Entry *e = w->entries + i;
        Text name = name_of(w, e, naming->path, joined);
        if (name.length && name.at[name.length - 1] == '/') continue; /* A folder, as V7 marks it. */
        int found = split(naming, name, &key, &field);
        if (!found) continue;
        PyObject *member = NULL;
        if (found > 0) {
            PyObject *value = value_of(w, e, naming, field);
            if (value != Py_None) *loaded += e->size;
            if (e->target) *deferred += e->size;
            member = new_member((PyObject *[]){key, field, value, PyLong_FromLongLong(e->start),
                                               PyLong_FromLongLong(e->data), PyLong_FromLongLong(e->size)});
        }
        if (!member || PyList_Append(members, member)) Py_CLEAR(members);
        Py_XDECREF(member);
    }
    return members;
}

static PyObject *detail_of(const Walk *w, int status, Text path) {
    if (status == OVERSIZE) return Py_BuildValue("LL", (long long)w->detail, (long long)w->oversize);
    if (status != SPECIAL) return PyLong_FromLongLong(w->detail);
    const Entry *e = &w->special;
    const uint8_t *header = w->bytes + e->header;
    uint8_t joined[256];
    Text link = {header + LINK_AT, until_nul(header + LINK_AT, 100)};
    if (e->link.length >= 0) link = (Text){w->bytes + e->link.at, e->link.length};
    return Py_BuildValue("CNNy#y#LLL", (int)e->type, decode(name_of(w, e, path, joined)), decode(link), header,
                         (Py_ssize_t)BLOCK, w->bytes + e->pax.at, (Py_ssize_t)e->pax.length,
                         (long long)e->start, (long long)e->data, (long long)e->size);
}

static PyObject *failure(int error) {
    if (error == ENOMEM) return PyErr_NoMemory();
    if (error < 0) return PyErr_Format(PyExc_OSError, "the file became shorter while it was read");
    errno = error;
    return PyErr_SetFromErrno(PyExc_OSError);
}

static PyObject *run_walk(Walk *w, Naming *naming) {
    PyThreadState *thread = w->fd >= 0 ? PyEval_SaveThread() : NULL;
    if (w->fd >= 0 && w->keep && naming->wanted == Py_None) announce(w);
    int status = follow(w);
    stamp(w);
    if (thread) PyEval_RestoreThread(thread);
    if (status == FAILED) return failure(w->error);

    int64_t loaded = 0, deferred = 0;
    PyObject *members = collect(w, naming, &loaded, &deferred);
    if (!members) return NULL;
    thread = deferred >= (w->fd >= 0 ? 1 : WORTH_RELEASING) ? PyEval_SaveThread() : NULL;
    int error = deferred ? deliver(w) : 0;
    if (deferred) stamp(w);
    if (thread) PyEval_RestoreThread(thread);
    if (error) {
        Py_DECREF(members);
        return failure(error);
    }
    return Py_BuildValue("(NLLiN)(LL)", members, (long long)w->position, (long long)loaded, status,
                         detail_of(w, status, naming->path), (long long)w->file_size, (long long)w->modified);
}

static PyObject *walk(PyObject *module, PyObject *args) {
    PyObject *source;
    long long position, end, span, big, header_limit;
    int keep;
    const char *path;
    Py_ssize_t path_length;
    Naming naming = {0};
    if (!PyArg_ParseTuple(args, "OLLLLLpOOy#", &source, &position, &end, &span, &big, &header_limit, &keep,
                          &naming.wanted, &naming.rule, &path, &path_length))
        return NULL;
    if (position < 0 || position > 2 * LARGEST || span < 1 || span > LARGEST)
        return PyErr_Format(PyExc_ValueError, "the position or the span is out of range");
    naming.path = (Text){(const uint8_t *)path, path_length};
    Walk w = {.fd = -1, .position = position, .end = end, .goal = position + span, .big = big,
              .header_limit = header_limit, .keep = keep, .stretch = position, .needed = position,
              .step = 8 << 10};
    Py_buffer view = {0};
    if (PyLong_Check(source)) {
        if ((w.fd = PyObject_AsFileDescriptor(source)) < 0) return NULL;
    } else {
        if (PyObject_GetBuffer(source, &view, PyBUF_SIMPLE)) return NULL;
        w.bytes = view.buf;
        w.used = view.len;
        if (w.end > position + view.len) w.end = position + view.len;
    }
    PyObject *result = run_walk(&w, &naming);
    forget(&naming);
    free(w.entries);
    if (w.fd >= 0) free(w.bytes);
    else PyBuffer_Release(&view);
    return result;
}

/* The parts of a member that samples are made of, borrowed from its tuple. */
typedef struct {
    PyObject *tuple, *key, *field, *value;
} Member;

/* In the stable ABI only the first test is inline. */
static inline bool is_string(PyObject *object) { return PyUnicode_CheckExact(object) || PyUnicode_Check(object); }

static bool unpack(Member *member, PyObject *tuple) {
    if ((PyTuple_CheckExact(tuple) || PyTuple_Check(tuple)) && Py_SIZE(tuple) == MEMBER_LENGTH) {
        *member = (Member){tuple, PyTuple_GetItem(tuple, KEY), PyTuple_GetItem(tuple, FIELD),
                           PyTuple_GetItem(tuple, VALUE)};
        if (is_string(member->key) && is_string(member->field)) return true;
    }
    return PyErr_Format(PyExc_TypeError, "not a member: %R", tuple), false;
}

static inline bool same(PyObject *a, PyObject *b) { return a == b || !PyUnicode_Compare(a, b); }

static bool have_same_fields(const Member *a, const Member *b, Py_ssize_t count) {
    while (count && same(a->field, b->field)) a++, b++, count--;
    return !count;
}

static PyObject *shape_of(const Member *members, Py_ssize_t count) {
    PyObject *shape = PyTuple_New(count);
    for (Py_ssize_t i = 0; shape && i < count; i++) PyTuple_SetItem(shape, i, Py_NewRef(members[i].field));
    return shape;
}

static PyObject *sample_of(const Member *members, Py_ssize_t count, PyObject *url) {
    PyObject *sample = PyDict_New();
    if (!sample) return NULL;
    int failed = PyDict_SetItem(sample, key_name, members->key) || PyDict_SetItem(sample, url_name, url);
    for (Py_ssize_t i = 0; !failed && i < count; i++)
        if (members[i].value != Py_None) failed = PyDict_SetItem(sample, members[i].field, members[i].value);
    if (failed) Py_CLEAR(sample);
    return sample;
}

static PyObject *grouped(const Member *members, Py_ssize_t count, PyObject *url, PyObject *end) {
    PyObject *samples = PyList_New(0), *keys = PyList_New(0), *cursors = PyList_New(0), *shapes = PyList_New(0);
    PyObject *shape = NULL, *result = NULL;
    bool failed = !samples || !keys || !cursors || !shapes;
    Py_ssize_t first = 0;
    for (Py_ssize_t last = 1; !failed && last <= count; last++) {
        const Member *own = members + first;
        if (last < count ? same(own->key, members[last].key) : end == Py_None) continue;
        Py_ssize_t size = last - first;
        /* Neighbours with the same fields share a shape. */
        if (!shape || Py_SIZE(shape) != size || !have_same_fields(own - size, own, size)) {
            Py_XDECREF(shape);
            shape = shape_of(own, size);
        }
        PyObject *sample = shape ? sample_of(own, size, url) : NULL;
        failed = !sample || PyList_Append(samples, sample) || PyList_Append(keys, own->key) ||
                 PyList_Append(cursors, last < count ? PyTuple_GetItem(members[last].tuple, START) : end) ||
                 PyList_Append(shapes, shape);
        Py_XDECREF(sample);
        first = last;
    }
    if (!failed) result = Py_BuildValue("OOOOn", samples, keys, cursors, shapes, first);
    Py_XDECREF(shape);
    Py_XDECREF(samples);
    Py_XDECREF(keys);
    Py_XDECREF(cursors);
    Py_XDECREF(shapes);
    return result;
}

static PyObject *group(PyObject *module, PyObject *args) {
    PyObject *list, *url, *end, *result = NULL;
    if (!PyArg_ParseTuple(args, "O!UO", &PyList_Type, &list, &url, &end)) return NULL;
    PyObject *held = PyList_AsTuple(list); /* No other thread can change a tuple. */
    if (!held) return NULL;
    Py_ssize_t count = Py_SIZE(held), read = 0;
    Member *members = PyMem_New(Member, (size_t)count);
    while (members && read < count && unpack(&members[read], PyTuple_GetItem(held, read))) read++;
    if (!members) PyErr_NoMemory();
    else if (read == count) result = grouped(members, count, url, end);
    PyMem_Free(members);
    Py_DECREF(held);
    return result;
}

static PyObject *split_name(PyObject *module, PyObject *name) {
    PyObject *raw = PyUnicode_AsEncodedString(name, "utf-8", "surrogateescape"), *key, *field;
    if (!raw) return NULL;
    Naming naming = {.rule = Py_None};
    int found = split(&naming, (Text){(uint8_t *)PyBytes_AsString(raw), PyBytes_Size(raw)}, &key, &field);
    forget(&naming);
    Py_DECREF(raw);
    return found < 0 ? NULL : found ? Py_BuildValue("NN", key, field) : Py_NewRef(Py_None);
}

static PyObject *find_header(PyObject *module, PyObject *args) {
    Py_buffer view;
    Py_ssize_t aligned, found = -1;
    if (!PyArg_ParseTuple(args, "y*n", &view, &aligned)) return NULL;
    const uint8_t *bytes = view.buf;
    for (Py_ssize_t i = 0; found < 0 && i + BLOCK <= view.len; i++)
        if ((i % BLOCK == aligned || !memcmp(bytes + i + MAGIC_AT, "ustar", 5)) && checked_size(bytes + i) >= 0)
            found = i;
    PyBuffer_Release(&view);
    return PyLong_FromSsize_t(found);
}

static PyObject *number(PyObject *module, PyObject *field) {
    char *at;
    Py_ssize_t length;
    if (PyBytes_AsStringAndSize(field, &at, &length)) return NULL;
    return PyLong_FromLongLong(length > 12 ? -1 : parse_number((const uint8_t *)at, (int)length));
}

static PyObject *records(PyObject *module, PyObject *pax) {
    char *at;
    Py_ssize_t length;
    if (PyBytes_AsStringAndSize(pax, &at, &length)) return NULL;
    Text rest = {(const uint8_t *)at, length}, key, value;
    PyObject *list = PyList_New(0);
    for (int found; list && (found = next_record(&rest, &key, &value));) {
        PyObject *pair = found < 0 ? PyErr_Format(PyExc_ValueError, "a malformed PAX record")
                                   : Py_BuildValue("y#y#", key.at, (Py_ssize_t)key.length, value.at,
                                                   (Py_ssize_t)value.length);
        if (!pair || PyList_Append(list, pair)) Py_CLEAR(list);
        Py_XDECREF(pair);
    }
    return list;
}

static PyMethodDef methods[] = {
    {"walk", walk, METH_VARARGS, NULL},
    {"group", group, METH_VARARGS, NULL},
    {"split_name", split_name, METH_O, NULL},
    {"find_header", find_header, METH_VARARGS, NULL},
    {"number", number, METH_O, NULL},
    {"records", records, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};

static int prepare(PyObject *module) {
    /* glibc hands the top of its heap back whenever more is free there than twice the largest block that it
     * has unmapped. Until it has seen one larger than a few runs, each run's pages would be faulted in anew. */
    void *volatile block = malloc(8 << 20);
    free(block);

    if (!key_name && !(key_name = PyUnicode_InternFromString("__key__"))) return -1;
    if (!url_name && !(url_name = PyUnicode_InternFromString("__url__"))) return -1;
    return -(PyModule_AddIntMacro(module, MORE) || PyModule_AddIntMacro(module, SHORT) ||
             PyModule_AddIntMacro(module, ZEROS) || PyModule_AddIntMacro(module, BAD) ||
             PyModule_AddIntMacro(module, OVERSIZE) || PyModule_AddIntMacro(module, SPECIAL));
}

MODULE(_scan, methods, {Py_mod_exec, prepare}, LAST_SLOTS)
