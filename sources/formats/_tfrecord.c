/* TFRecord's framing and checksums, and tf.train.Example. _tfrecord.pyi has the contracts. */
#include "../extension.h"

#include <stdint.h>

#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "Numbers are copied from the file as they are, which takes a little-endian processor."
#endif

typedef const uint8_t *Bytes;

/* CRC-32C */

static uint32_t table[8][256];

static uint32_t crc_by_table(Bytes at, size_t size) {
    uint32_t crc = ~0u;
    for (uint64_t word; size >= 8; at += 8, size -= 8) {
        memcpy(&word, at, 8);
        word ^= crc;
        crc = 0;
        for (int i = 0; i < 8; i++) crc ^= table[7 - i][word >> 8 * i & 255];
    }
    while (size--) crc = table[0][(crc ^ *at++) & 255] ^ crc >> 8;
    return ~crc;
}

#if defined(__x86_64__)
#include <nmmintrin.h>
#define TARGET __attribute__((target("sse4.2")))
#define HAS_INSTRUCTION __builtin_cpu_supports("sse4.2")
#define CRC_WORD _mm_crc32_u64
#define CRC_BYTE _mm_crc32_u8
#elif defined(__ARM_FEATURE_CRC32)
#include <arm_acle.h>
#define TARGET
#define HAS_INSTRUCTION 1
#define CRC_WORD __crc32cd
#define CRC_BYTE __crc32cb
#elif defined(__aarch64__) && defined(__linux__) && !defined(__clang__)
#include <arm_acle.h>
#include <sys/auxv.h>
#define TARGET __attribute__((target("+crc")))
#define HAS_INSTRUCTION (getauxval(AT_HWCAP) & HWCAP_CRC32)
#define CRC_WORD __crc32cd
#define CRC_BYTE __crc32cb
#endif

#ifdef TARGET
enum { LANE = 512 };
static uint32_t past_lane[4][256]; /* What each byte of a checksum becomes over LANE zeros. */

static inline uint32_t shifted(uint64_t crc) {
    uint32_t result = 0;
    for (int i = 0; i < 4; i++) result ^= past_lane[i][crc >> 8 * i & 255];
    return result;
}

TARGET static void fill_past_lane(void) {
    for (uint32_t entry = 0; entry < 4 * 256; entry++) {
        uint64_t crc = (entry & 255) << 8 * (entry >> 8);
        for (int i = 0; i < LANE; i += 8) crc = CRC_WORD(crc, 0);
        past_lane[entry >> 8][entry & 255] = (uint32_t)crc;
    }
}

TARGET static uint32_t crc_by_instruction(Bytes at, size_t size) {
    uint64_t crc = ~0u;
    /* The instruction takes three cycles, and another can start in each, so three lanes go as fast as one. */
    for (; size >= 3 * LANE; at += 3 * LANE, size -= 3 * LANE) {
        uint64_t lanes[3] = {crc, 0, 0}, word;
        for (int i = 0; i < LANE; i += 8)
            for (int lane = 0; lane < 3; lane++) {
                memcpy(&word, at + lane * LANE + i, 8);
                lanes[lane] = CRC_WORD(lanes[lane], word);
            }
        crc = shifted(shifted(lanes[0]) ^ lanes[1]) ^ lanes[2];
    }
    for (uint64_t word; size >= 8; at += 8, size -= 8) {
        memcpy(&word, at, 8);
        crc = CRC_WORD(crc, word);
    }
    while (size--) crc = CRC_BYTE((uint32_t)crc, *at++);
    return ~(uint32_t)crc;
}
#endif

static uint32_t (*crc32c)(Bytes, size_t) = crc_by_table;

/* Whether `size` bytes are followed by their checksum, which the format stores rotated and offset. */
static int is_sound(Bytes at, size_t size) {
    uint32_t stored, crc = crc32c(at, size);
    memcpy(&stored, at + size, 4);
    return stored == (crc >> 15 | crc << 17) + 0xa282ead8u;
}

/* Protocol buffers */

enum { VARINT, FIXED64, SIZED, FIXED32 = 5 };       /* wire types */
enum { NO_KIND, BYTES_LIST, FLOAT_LIST, INT64_LIST }; /* the field numbers of a Feature */

typedef struct {
    Bytes at, end;
} Span;

typedef struct {
    uint64_t number, value;
    int wire;
    Span body; /* of any but a varint */
} Field;

static inline int varint(Span *from, uint64_t *value) {
    *value = 0;
    for (int shift = 0; shift < 70 && from->at < from->end; shift += 7) {
        uint8_t byte = *from->at++;
        *value |= (uint64_t)(byte & 127) << shift;
        if (byte < 128) return 1;
    }
    return 0;
}

static int malformed(void) {
    PyErr_SetString(PyExc_ValueError, "malformed");
    return -1;
}

/* 1 for a field, 0 at the end, or -1. Fields numbered up to `sized` must be strings or messages. */
static inline int next_field(Span *from, Field *field, uint64_t sized) {
    uint64_t tag, size = 0;
    if (from->at == from->end) return 0;
    if (!varint(from, &tag) || tag < 8 || tag >> 32) return malformed();
    field->number = tag >> 3, field->wire = tag & 7;
    if (field->number <= sized && field->wire != SIZED) return malformed();
    if (field->wire == VARINT) return varint(from, &field->value) ? 1 : malformed();
    if (field->wire == FIXED64 || field->wire == FIXED32) size = field->wire == FIXED64 ? 8 : 4;
    else if (field->wire != SIZED || !varint(from, &size)) return malformed();
    if (size > (uint64_t)(from->end - from->at)) return malformed();
    field->body = (Span){from->at, from->at + size};
    from->at += size;
    return 1;
}

/* Examples */

typedef struct {
    Span text;
    PyObject *name;
    int wanted, listed, scalar;
} Name;

enum { NAMES = 256 };

typedef struct {
    PyObject *columns, *lists, *scalars, *empty, *float32, *int64;
    Name names[NAMES]; /* by a hash, so that each is decoded and looked up once in a call */
    int kind;          /* of the feature whose values are in `held`: as floats, integers or spans */
    char *held;
    size_t used, room;
} Parser;

static Name *name_of(Parser *parser, Span text) {
    size_t size = (size_t)(text.end - text.at);
    Name *name = &parser->names[crc32c(text.at, size) % NAMES];
    if (name->name && (size_t)(name->text.end - name->text.at) == size && !memcmp(name->text.at, text.at, size))
        return name;
    Py_XDECREF(name->name);
    name->name = PyUnicode_DecodeUTF8((const char *)text.at, (Py_ssize_t)size, NULL);
    if (!name->name) return NULL;
    name->text = text;
    name->wanted = parser->columns == Py_None || PySequence_Contains(parser->columns, name->name);
    name->listed = parser->lists == Py_True || PySequence_Contains(parser->lists, name->name);
    name->scalar = PySequence_Contains(parser->scalars, name->name);
    return PyErr_Occurred() ? NULL : name;
}

static inline int hold(Parser *parser, const void *values, size_t size) {
    if (parser->used + size >= parser->room) {
        size_t room = 2 * (parser->used + size) + 4096;
        char *grown = PyMem_Realloc(parser->held, room);
        if (!grown) return PyErr_NoMemory(), -1;
        parser->held = grown, parser->room = room;
    }
    memcpy(parser->held + parser->used, values, size);
    parser->used += size;
    return 0;
}

/* One field of a list: a value, or packed values. */
static int hold_field(Parser *parser, Field *field) {
    if (parser->kind == BYTES_LIST)
        return field->wire == SIZED ? hold(parser, &field->body, sizeof(Span)) : malformed();
    if (parser->kind == INT64_LIST && field->wire == VARINT) return hold(parser, &field->value, 8);
    if (field->wire != SIZED && !(parser->kind == FLOAT_LIST && field->wire == FIXED32)) return malformed();
    Span body = field->body;
    size_t size = (size_t)(body.end - body.at);
    if (parser->kind == FLOAT_LIST) return size % 4 ? malformed() : hold(parser, body.at, size);
    for (uint64_t value; body.at < body.end;)
        if ((varint(&body, &value) ? hold(parser, &value, 8) : malformed()) < 0) return -1;
    return 0;
}

/* As in any protocol buffer, a second list of the same kind continues the first, and one of another replaces it. */
static int hold_feature(Parser *parser, Span feature) {
    Field list, field = {0};
    int more;
    while ((more = next_field(&feature, &list, INT64_LIST)) > 0) {
        if (list.number > INT64_LIST) continue;
        if ((int)list.number != parser->kind) parser->kind = (int)list.number, parser->used = 0;
        while ((more = next_field(&list.body, &field, 0)) > 0)
            if (field.number == 1 && hold_field(parser, &field) < 0) return -1;
        if (more < 0) break;
    }
    return more;
}

static PyObject *bytes_of(Span span) { return PyBytes_FromStringAndSize((const char *)span.at, span.end - span.at); }

static PyObject *held_array(Parser *parser, Py_ssize_t count) {
    PyObject *size = PyLong_FromSsize_t(count), *type = parser->kind == FLOAT_LIST ? parser->float32 : parser->int64;
    PyObject *array = size ? PyObject_CallFunctionObjArgs(parser->empty, size, type, NULL) : NULL;
    Py_XDECREF(size);
    Py_buffer view;
    if (!array || !count) return array;
    if (PyObject_GetBuffer(array, &view, PyBUF_WRITABLE) < 0) return Py_DECREF(array), NULL;
    memcpy(view.buf, parser->held, parser->used);
    PyBuffer_Release(&view);
    return array;
}

static PyObject *held_value(Parser *parser, Name *name) {
    int kind = parser->kind;
    if (kind == NO_KIND) Py_RETURN_NONE;
    Py_ssize_t count = (Py_ssize_t)(parser->used / (kind == BYTES_LIST ? sizeof(Span) : kind == FLOAT_LIST ? 4 : 8));
    if (name->scalar || (kind == BYTES_LIST && !name->listed)) {
        if (count != 1) {
            PyObject *facts = Py_BuildValue("On", name->name, count);
            if (facts) PyErr_SetObject(PyExc_LookupError, facts);
            Py_XDECREF(facts);
            return NULL;
        }
        if (kind == BYTES_LIST) return bytes_of(*(Span *)parser->held);
        if (kind == FLOAT_LIST) return PyFloat_FromDouble(*(float *)parser->held);
        return PyLong_FromLongLong(*(int64_t *)parser->held);
    }
    if (kind != BYTES_LIST) return held_array(parser, count);
    PyObject *list = PyList_New(count);
    for (Py_ssize_t i = 0; list && i < count; i++) {
        PyObject *item = bytes_of(((Span *)parser->held)[i]);
        if (item) PyList_SetItem(list, i, item);
        else Py_CLEAR(list);
    }
    return list;
}

/* Appends the value of each step of a FeatureList. */
static int add_steps(Parser *parser, Name *name, Span from, PyObject *steps) {
    Field step;
    int more;
    while ((more = next_field(&from, &step, 1)) > 0) {
        if (step.number != 1) continue;
        parser->kind = NO_KIND;
        PyObject *value = hold_feature(parser, step.body) < 0 ? NULL : held_value(parser, name);
        more = value ? PyList_Append(steps, value) : -1;
        Py_XDECREF(value);
        if (more < 0) break;
    }
    return more;
}

/* One entry of a map from names to Features, or to FeatureLists. The name may come after the value. */
static int add_entry(Parser *parser, Span entry, int has_steps, PyObject *into) {
    Field field;
    Span rest = entry;
    Name *name = NULL;
    int more;
    while ((more = next_field(&rest, &field, 2)) > 0)
        if (field.number == 1 && !(name = name_of(parser, field.body))) return -1;
    if (more < 0 || (!name && !(name = name_of(parser, (Span){entry.at, entry.at})))) return -1;
    if (!name->wanted) return 0;
    PyObject *value = has_steps ? PyList_New(0) : NULL;
    if (has_steps && !value) return -1;
    parser->kind = NO_KIND;
    while (!more && next_field(&entry, &field, 2) > 0)
        if (field.number == 2)
            more = has_steps ? add_steps(parser, name, field.body, value) : hold_feature(parser, field.body);
    if (!more && !has_steps) value = held_value(parser, name);
    more = more || !value ? -1 : PyDict_SetItem(into, name->name, value);
    Py_XDECREF(value);
    return more;
}

/* Field 1 has an Example's features or a SequenceExample's context, and field 2 the latter's feature lists. */
static PyObject *example(Parser *parser, Span record) {
    PyObject *maps[] = {NULL, NULL}, *sample = NULL;
    Field map, entry;
    int more, is_empty = record.at == record.end;
    while ((more = next_field(&record, &map, 2)) > 0) {
        if (map.number > 2) continue;
        PyObject **into = &maps[map.number - 1];
        if (!*into && !(*into = PyDict_New())) goto done;
        while ((more = next_field(&map.body, &entry, 1)) > 0)
            if (entry.number == 1 && add_entry(parser, entry.body, map.number == 2, *into) < 0) goto done;
        if (more < 0) break;
    }
    if (more < 0) goto done;
    if (!maps[0] && !maps[1]) {
        if (is_empty) return PyDict_New();
        malformed();
    } else if (maps[0] && maps[1]) {
        Py_ssize_t count = PyDict_Size(maps[0]) + PyDict_Size(maps[1]);
        if (PyDict_Update(maps[0], maps[1]) < 0) goto done;
        if (PyDict_Size(maps[0]) == count) sample = Py_NewRef(maps[0]);
        else PyErr_SetString(PyExc_ValueError, "twice");
    } else {
        sample = Py_NewRef(maps[0] ? maps[0] : maps[1]);
    }
done:
    Py_XDECREF(maps[0]);
    Py_XDECREF(maps[1]);
    return sample;
}

/* Records: a length of 8 bytes, its checksum, the payload, and its checksum. */

enum { HEADER = 12, FRAME = 16, LARGE = 1 << 18 };

static int append(PyObject *list, PyObject *item) {
    int result = item ? PyList_Append(list, item) : -1;
    Py_XDECREF(item);
    return result;
}

/* The exception that a record's content caused, or NULL if it is of another kind. */
static PyObject *take_fault(void) {
    PyObject *kind, *fault, *traceback;
    if (!PyErr_ExceptionMatches(PyExc_ValueError) && !PyErr_ExceptionMatches(PyExc_LookupError)) return NULL;
    PyErr_Fetch(&kind, &fault, &traceback);
    PyErr_NormalizeException(&kind, &fault, &traceback);
    Py_XDECREF(kind);
    Py_XDECREF(traceback);
    return fault;
}

static PyObject *py_records(PyObject *module, PyObject *args) {
    Parser parser = {0};
    Bytes data;
    Py_ssize_t size, at = 0;
    long long key;
    unsigned long long most;
    int raw;
    if (!PyArg_ParseTuple(args, "y#LKpOOO(OOO)", &data, &size, &key, &most, &raw, &parser.columns, &parser.lists,
                          &parser.scalars, &parser.empty, &parser.float32, &parser.int64))
        return NULL;
    PyObject *values = PyList_New(0), *edges = Py_BuildValue("[L]", key), *faults = PyList_New(0), *result = NULL;
    if (!values || !edges || !faults) goto done;
    while (size - at >= FRAME && is_sound(data + at, 8)) {
        uint64_t length;
        memcpy(&length, data + at, 8);
        if (length > most || length > (uint64_t)(size - at - FRAME)) break;
        Span record = {data + at + HEADER, data + at + HEADER + length};
        /* For a small record, winning the GIL back would take longer than the checksum does. */
        PyThreadState *state = length >= LARGE ? PyEval_SaveThread() : NULL;
        int sound = is_sound(record.at, length);
        if (state) PyEval_RestoreThread(state);
        if (!sound) PyErr_SetString(PyExc_ValueError, "checksum");
        PyObject *value = !sound ? NULL : raw ? bytes_of(record) : example(&parser, record);
        int failed = !value;
        if (append(values, failed ? take_fault() : value) < 0) goto done;
        if (failed && append(faults, PyLong_FromSsize_t(PyList_Size(values) - 1)) < 0) goto done;
        at += FRAME + (Py_ssize_t)length;
        if (append(edges, PyLong_FromLongLong(key + at)) < 0) goto done;
    }
    result = PyTuple_Pack(3, values, edges, faults);
done:
    for (int i = 0; i < NAMES; i++) Py_XDECREF(parser.names[i].name);
    PyMem_Free(parser.held);
    Py_XDECREF(values);
    Py_XDECREF(edges);
    Py_XDECREF(faults);
    return result;
}

static PyObject *py_length(PyObject *module, PyObject *args) {
    Bytes data;
    Py_ssize_t size;
    uint64_t length;
    if (!PyArg_ParseTuple(args, "y#", &data, &size)) return NULL;
    if (size < HEADER || !is_sound(data, 8)) Py_RETURN_NONE;
    memcpy(&length, data, 8);
    return PyLong_FromUnsignedLongLong(length);
}

static PyObject *py_crc32c(PyObject *module, PyObject *args) {
    Bytes data;
    Py_ssize_t size;
    int by_table = 0;
    if (!PyArg_ParseTuple(args, "y#|p", &data, &size, &by_table)) return NULL;
    return PyLong_FromUnsignedLong((by_table ? crc_by_table : crc32c)(data, (size_t)size));
}

static PyMethodDef methods[] = {
    {"records", py_records, METH_VARARGS, NULL},
    {"length", py_length, METH_VARARGS, NULL},
    {"crc32c", py_crc32c, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static int prepare(PyObject *module) {
    static int done; /* A second import must not write to tables that are in use. */
    if (done++) return 0;
    /* Row n has the effect of a byte that n more follow. */
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t crc = byte;
        for (int row = 0; row < 8; row++) {
            for (int bit = 0; bit < 8; bit++) crc = crc >> 1 ^ (crc & 1 ? 0x82f63b78u : 0);
            table[row][byte] = crc;
        }
    }
#ifdef TARGET
    if (HAS_INSTRUCTION) fill_past_lane(), crc32c = crc_by_instruction;
#endif
    return 0;
}

MODULE(_tfrecord, methods, {Py_mod_exec, prepare}, LAST_SLOTS)
