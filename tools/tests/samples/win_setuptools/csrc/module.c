// It declares its part of Python's stable ABI by itself, so that it needs no C runtime's headers.
typedef struct { long long count; void* type; void* init; long long index; void* copy; } Base;
typedef struct { Base base; const char *name, *doc; long long size; void* rest[5]; } Module;

__declspec(dllimport) void* PyModule_Create2(Module*, int);
__declspec(dllimport) int PyModule_AddIntConstant(void*, const char*, long);
int twice_on_host(int);

static Module definition = {{1}, "_C", 0, -1};

void* PyInit__C(void) {
  void* module = PyModule_Create2(&definition, 3);
  if (module) PyModule_AddIntConstant(module, "answer", twice_on_host(21));
  return module;
}
