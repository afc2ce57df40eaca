/* What every C module begins with.
 *
 * All of them are safe without the GIL, because they keep to three rules. Static data is written once, at import,
 * or else under a lock. A call borrows references only from tuples and from containers that it made itself.
 * No state outlives a call.
 */
#ifndef SHARDLINE_EXTENSION_H
#define SHARDLINE_EXTENSION_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>
/* The stable ABI's Python.h leaves these out. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#ifdef Py_GIL_DISABLED
#define LAST_SLOTS {Py_mod_gil, Py_MOD_GIL_NOT_USED}, {0, NULL}
#define LOCK(object) Py_BEGIN_CRITICAL_SECTION(object)
#define UNLOCK() Py_END_CRITICAL_SECTION()
#else
#define LAST_SLOTS {0, NULL}
#define LOCK(object) {
#define UNLOCK() }
#endif

/* Defines the module `name`. After its methods come its slots, which end with LAST_SLOTS. */
#define MODULE(name, methods, ...)                                                                     \
    static PyModuleDef_Slot slots[] = {__VA_ARGS__};                                                   \
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, #name, .m_methods = methods, .m_slots = slots}; \
    PyMODINIT_FUNC PyInit_##name(void) { return PyModuleDef_Init(&definition); }

#endif
