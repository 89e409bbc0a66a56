// The part of CANN's runtime that keeps state. A chip's memory is the host's, and no kernel runs
// here: runtime.py computes them. The signatures are those of the headers in the torch-npu wheel.
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum {
  OK = 0,
  NO_CONTEXT = 107002,
  STREAM_IS_CAPTURING = 107027,
  OUT_OF_MEMORY = 207001,
  PAGE = 4096,
  CHIPS = 4,
};

// runtime.py reads and writes these.
size_t pretend_capacity = (size_t)4 << 30, pretend_used;
long pretend_launches, pretend_waits;
uintptr_t pretend_capture;  // the graph that is being captured, or 0
void (*pretend_on_wait)(void);
int (*pretend_on_replay)(uintptr_t graph);
int (*pretend_on_collective)(const char* name, uintptr_t* arguments);

static __thread int chip = -1;
static __thread bool is_rehearsal;
static uintptr_t handles;

static void* new_handle(void) { return (void*)__atomic_add_fetch(&handles, 16, __ATOMIC_RELAXED); }

static void* map(size_t size) {
  return mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

static bool take(size_t size) {
  if (pretend_used + size > pretend_capacity) return false;
  pretend_used += size;
  return true;
}

// While torch_npu's front end runs, its temporaries hold no results, so its copies move nothing.
void pretend_rehearse(bool on) { is_rehearsal = on; }

// A captured kernel is launched by its graph, and not by the host.
int pretend_launch(void) {
  if (!pretend_capture) ++pretend_launches;
  return OK;
}

int pretend_wait(void) {
  if (pretend_capture) return STREAM_IS_CAPTURING;
  ++pretend_waits;
  if (pretend_on_wait) pretend_on_wait();
  return OK;
}

const char* aclrtGetSocName(void) { return "Ascend910B3"; }
const char* aclGetRecentErrMsg(void) { return "This CANN is a stand-in."; }

int aclsysGetVersionStr(const char* package, char* version) {
  strcpy(version, "9.1.0");
  return OK;
}

// The version is the first field of the structure.
int aclsysGetCANNVersion(int package, char* version) { return aclsysGetVersionStr("", version); }

int aclrtGetDeviceCount(uint32_t* count) {
  *count = CHIPS;
  return OK;
}

int aclrtSetDevice(int index) {
  chip = index;
  return OK;
}

int aclrtGetDevice(int* index) {
  if (chip < 0) return NO_CONTEXT;
  *index = chip;
  return OK;
}

int aclrtGetCurrentContext(uintptr_t* context) {
  if (chip < 0) return NO_CONTEXT;
  *context = chip + 1;
  return OK;
}

int aclrtSetCurrentContext(uintptr_t context) { return aclrtSetDevice(context - 1); }

int aclGetDeviceCapability(uint32_t index, int kind, int64_t* value) {
  *value = 24;  // cores
  return OK;
}

size_t aclGetCompileoptSize(int option) { return sizeof "disable"; }

int aclGetCompileopt(int option, char* value, size_t size) {
  strcpy(value, "disable");
  return OK;
}

// Memory. An allocation keeps its size in the page before it.

int aclrtGetMemInfo(int kind, size_t* free, size_t* total) {
  *total = pretend_capacity;
  *free = pretend_capacity - pretend_used;
  return OK;
}

int aclrtMalloc(char** address, size_t size, int policy) {
  if (!take(size)) return OUT_OF_MEMORY;
  *address = (char*)map(PAGE + size) + PAGE;
  *(size_t*)(*address - PAGE) = size;
  return OK;
}

int aclrtMallocAlign32(char** address, size_t size, int policy) {
  return aclrtMalloc(address, size, policy);
}

int aclrtFree(char* address) {
  size_t size = *(size_t*)(address - PAGE);
  pretend_used -= size;
  return munmap(address - PAGE, PAGE + size);
}

int aclrtReserveMemAddress(void** address, size_t size, size_t align, void* hint, uint64_t flags) {
  *address = map(size);
  return OK;
}

int aclrtMallocPhysical(size_t** handle, size_t size, void* properties, uint64_t flags) {
  if (!take(size)) return OUT_OF_MEMORY;
  *handle = malloc(sizeof size);
  **handle = size;
  return OK;
}

int aclrtFreePhysical(size_t* handle) {
  pretend_used -= *handle;
  free(handle);
  return OK;
}

int aclrtMallocHost(void** address, size_t size) { return posix_memalign(address, PAGE, size); }

int aclrtFreeHost(void* address) {
  free(address);
  return OK;
}

// torch_npu waits for the stream before this call, and that wait is the one that is counted.
int aclrtMemcpy(void* to, size_t room, const void* from, size_t size, int kind) {
  if (!is_rehearsal) memmove(to, from, size);
  return pretend_capture ? STREAM_IS_CAPTURING : OK;
}

int aclrtMemcpyAsync(void* to, size_t room, const void* from, size_t size, int kind, void* stream) {
  if (!is_rehearsal) memmove(to, from, size);
  return pretend_launch();
}

// Streams and events. All work is done by the time that anyone asks.

int aclrtCreateStream(void** stream) {
  *stream = new_handle();
  return OK;
}

int aclrtCreateStreamWithConfig(void** stream) { return aclrtCreateStream(stream); }
int aclrtCreateEventWithFlag(void** event) { return aclrtCreateStream(event); }
int aclrtCreateEventExWithFlag(void** event) { return aclrtCreateStream(event); }

int aclrtQueryEventStatus(void* event, int* is_complete) {
  *is_complete = 1;
  return OK;
}

int aclrtSynchronizeStream(void) { return pretend_wait(); }
int aclrtSynchronizeStreamWithTimeout(void) { return pretend_wait(); }
int aclrtSynchronizeDevice(void) { return pretend_wait(); }
int aclrtSynchronizeDeviceWithTimeout(void) { return pretend_wait(); }
int aclrtSynchronizeEvent(void) { return pretend_wait(); }

// Kernels of the older kind, which torch_npu compiles by name.

int aclopCompileAndExecute(void) { return pretend_launch(); }
int aclopCompileAndExecuteV2(void) { return pretend_launch(); }

// Graphs

int aclmdlRICaptureBegin(void* stream, int mode) {
  pretend_capture = (uintptr_t)new_handle();
  return OK;
}

int aclmdlRICaptureGetInfo(void* stream, int* status, uintptr_t* graph) {
  *status = pretend_capture != 0;
  if (graph) *graph = pretend_capture;
  return OK;
}

int aclmdlRICaptureEnd(void* stream, uintptr_t* graph) {
  *graph = pretend_capture;
  pretend_capture = 0;
  return OK;
}

int aclmdlRIExecuteAsync(uintptr_t graph, void* stream) {
  pretend_launch();
  return pretend_on_replay(graph);
}
