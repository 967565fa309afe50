/* cudamem.h as an extension module uses it. Pointers and handles are Python ints. */
#include <Python.h>

/* After Python.h, which makes it declare cudamem_import. */
#include <cudamem.h>
#include <pthread.h>

typedef unsigned long long Word;
#define POINTER(word) ((void*)(uintptr_t)(word))
#define WORD(pointer) ((Word)(uintptr_t)(pointer))

static const cudamem_api* api;

static PyObject* open_client(PyObject* self, PyObject* args) {
  const char* owner;
  unsigned flags = 0;
  if (!PyArg_ParseTuple(args, "z|I", &owner, &flags)) return NULL;
  cudamem_client* client = api->open_client(owner, flags);
  return client ? PyLong_FromVoidPtr(client) : NULL;
}

static PyObject* allocate(PyObject* self, PyObject* args) {
  Word client, nbytes, stream = 0;
  int device = -1;
  void* ptr = NULL;
  if (!PyArg_ParseTuple(args, "KK|Ki", &client, &nbytes, &stream, &device)) return NULL;
  int status = api->allocate(POINTER(client), &ptr, nbytes, device, POINTER(stream));
  return Py_BuildValue("iK", status, WORD(ptr));
}

static PyObject* free_block(PyObject* self, PyObject* args) {
  Word client, ptr;
  if (!PyArg_ParseTuple(args, "KK", &client, &ptr)) return NULL;
  return PyLong_FromLong(api->free(POINTER(client), POINTER(ptr)));
}

static PyObject* record_stream(PyObject* self, PyObject* args) {
  Word client, ptr, stream;
  if (!PyArg_ParseTuple(args, "KKK", &client, &ptr, &stream)) return NULL;
  return PyLong_FromLong(api->record_stream(POINTER(client), POINTER(ptr), POINTER(stream)));
}

static PyObject* stats(PyObject* self, PyObject* args) {
  Word client;
  int device = -1;
  cudamem_stats found = {0};
  if (!PyArg_ParseTuple(args, "K|i", &client, &device)) return NULL;
  int status = api->stats(POINTER(client), device, &found);
#define FIELD(name) #name, (Word)found.name
  return Py_BuildValue("i{sKsKsKsKsKsKsKsKsK}", status, FIELD(used_current), FIELD(used_high),
                       FIELD(allocations), FIELD(total_allocations), FIELD(limit),
                       FIELD(pool_used_current), FIELD(pool_reserved_current),
                       FIELD(pool_reserved_high), FIELD(pool_max_size));
}

static PyObject* reset_peaks(PyObject* self, PyObject* args) {
  Word client;
  int device = -1;
  if (!PyArg_ParseTuple(args, "K|i", &client, &device)) return NULL;
  return PyLong_FromLong(api->reset_peaks(POINTER(client), device));
}

static PyObject* set_limit(PyObject* self, PyObject* args) {
  Word client, nbytes;
  int device = -1;
  if (!PyArg_ParseTuple(args, "KK|i", &client, &nbytes, &device)) return NULL;
  return PyLong_FromLong(api->set_limit(POINTER(client), device, nbytes));
}

static PyObject* trim(PyObject* self, PyObject* args) {
  Word client;
  int device = -1;
  if (!PyArg_ParseTuple(args, "K|i", &client, &device)) return NULL;
  return PyLong_FromLong(api->trim(POINTER(client), device));
}

static PyObject* without_results(PyObject* self, PyObject* client) {
  return Py_BuildValue("ii", api->allocate(PyLong_AsVoidPtr(client), NULL, 1, 0, NULL),
                       api->stats(PyLong_AsVoidPtr(client), 0, NULL));
}

enum { THREADS = 4, KEPT = 8 };

typedef struct {
  cudamem_client* client;
  int (*set_context)(void* context);
  int (*fill)(void* ptr, unsigned char byte, size_t nbytes, void* stream);
  void *context, *stream;
  unsigned rounds, seed;
  int status;
} Worker;

/* Replaces blocks at random, writing to each, so that an early reuse is a race. */
static void* work(void* argument) {
  Worker* worker = argument;
  void* kept[KEPT] = {0};
  /* The first block is taken before this thread has a context. */
  int status = api->allocate(worker->client, &kept[0], 1, -1, worker->stream);
  if (!status) status = worker->set_context(worker->context);
  for (unsigned round = 1; round < worker->rounds && !status; round++) {
    void** ptr = &kept[rand_r(&worker->seed) % KEPT];
    size_t nbytes = 1 + rand_r(&worker->seed) % (256u << round % 10);
    status = api->free(worker->client, *ptr);
    if (!status) status = api->allocate(worker->client, ptr, nbytes, -1, worker->stream);
    if (!status) status = worker->fill(*ptr, round, nbytes, worker->stream);
    if (!status && round % 100 == 0) status = api->trim(worker->client, -1);
  }
  for (int i = 0; i < KEPT && !status; i++) status = api->free(worker->client, kept[i]);
  worker->status = status;
  return NULL;
}

/* Keeps the GIL throughout, so a worker that needed it would hang. */
static PyObject* run_threads(PyObject* self, PyObject* args) {
  Word client, set_context, fill, context, streams[THREADS];
  unsigned rounds;
  Worker workers[THREADS];
  pthread_t threads[THREADS];
  int started = 0;
  if (!PyArg_ParseTuple(args, "KKKK(KKKK)I", &client, &set_context, &fill, &context, &streams[0],
                        &streams[1], &streams[2], &streams[3], &rounds))
    return NULL;
  for (; started < THREADS; started++) {
    workers[started] = (Worker){.client = POINTER(client),
                                .set_context = POINTER(set_context),
                                .fill = POINTER(fill),
                                .context = POINTER(context),
                                .stream = POINTER(streams[started]),
                                .rounds = rounds,
                                .seed = started};
    if (pthread_create(&threads[started], NULL, work, &workers[started])) break;
  }
  for (int i = 0; i < started; i++) pthread_join(threads[i], NULL);
  if (started < THREADS) return PyErr_Format(PyExc_OSError, "cannot start a thread");
  return Py_BuildValue("[iiii]", workers[0].status, workers[1].status, workers[2].status,
                       workers[3].status);
}

static PyMethodDef methods[] = {{"open_client", open_client, METH_VARARGS, NULL},
                                {"allocate", allocate, METH_VARARGS, NULL},
                                {"free", free_block, METH_VARARGS, NULL},
                                {"record_stream", record_stream, METH_VARARGS, NULL},
                                {"stats", stats, METH_VARARGS, NULL},
                                {"reset_peaks", reset_peaks, METH_VARARGS, NULL},
                                {"set_limit", set_limit, METH_VARARGS, NULL},
                                {"trim", trim, METH_VARARGS, NULL},
                                {"without_results", without_results, METH_O, NULL},
                                {"run_threads", run_threads, METH_VARARGS, NULL},
                                {0}};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "from_c", .m_methods = methods};

PyMODINIT_FUNC PyInit_from_c(void) {
  api = cudamem_import();
  PyObject* module = api ? PyModule_Create(&definition) : NULL;
#ifdef Py_GIL_DISABLED
  if (module) PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED);
#endif
  return module;
}
