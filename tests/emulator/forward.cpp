// Stands between CuPy's compiled modules and the mock's Python functions. A ctypes callback would do, but it
// swallows exceptions. Every argument is an integer or a pointer, so one signature serves for all.
#include <utility>

extern "C" {
void* PyObject_CallFunction(void* function, const char* format, ...);
long PyLong_AsLong(void* number);
void Py_IncRef(void* object);
void Py_DecRef(void* object);
int Py_IsInitialized();
extern char _Py_NoneStruct;
}

struct Target {
  void* function;
  const char* format;  // of its arguments, as Py_BuildValue reads it
  bool gives_object;
  long failure;  // what tells Cython that an exception is set
};
constexpr int TARGETS = 64;
static Target targets[TARGETS];

template <int INDEX>
long forward(long a, long b, long c, long d, long e, long f, long g, long h, long i, long j, long k) {
  const Target& target = targets[INDEX];
  if (!Py_IsInitialized()) {  // CuPy frees things as Python exits, when the mock is already gone
    Py_IncRef(&_Py_NoneStruct);
    return target.gives_object ? (long)&_Py_NoneStruct : 0;
  }
  void* result = PyObject_CallFunction(target.function, target.format, a, b, c, d, e, f, g, h, i, j, k);
  if (!result) return target.failure;
  if (target.gives_object) return (long)result;
  long number = PyLong_AsLong(result);
  Py_DecRef(result);
  return number;
}

template <int... INDEX>
void* forwarder(int index, std::integer_sequence<int, INDEX...>) {
  void* all[] = {(void*)forward<INDEX>...};
  return all[index];
}

// A C function that calls `function`.
extern "C" void* wrap(void* function, const char* format, bool gives_object, long failure) {
  static int count = 0;
  if (count == TARGETS) return nullptr;
  targets[count] = {function, format, gives_object, failure};
  return forwarder(count++, std::make_integer_sequence<int, TARGETS>());
}
