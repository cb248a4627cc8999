#include <Python.h>

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_mac"};

PyMODINIT_FUNC PyInit__mac(void) {
  PyObject* module = PyModule_Create(&definition);
  if (module && PyModule_AddIntConstant(module, "answer", ANSWER) < 0) Py_CLEAR(module);
  return module;
}
