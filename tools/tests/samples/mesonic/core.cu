#include <Python.h>

__global__ void twice(float* values) { values[threadIdx.x] *= 2; }

static PyObject* launch(PyObject*, PyObject*) {
  twice<<<1, 32>>>(nullptr);
  return PyLong_FromLong(cudaGetLastError());
}

static PyMethodDef methods[] = {{"launch", launch, METH_NOARGS, nullptr}, {}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_core", nullptr, -1, methods};

PyMODINIT_FUNC PyInit__core() { return PyModule_Create(&definition); }
