// Stands in for NVIDIA's driver and runtime, so that TensorFlow sees GPUs where there are none.
//
// Device memory is a file in shared memory, copies happen at once, and each launch goes to
// `on_launch`. Nothing else is computed: TensorFlow's own kernels leave their results untouched.

#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define MEMORY (1L << 30)
#define ARENA (8 * MEMORY)

typedef struct { const char *name, *image; } Function;

char *arena;
int load_error, launch_error;  // What our own kernels get, if a test sets them.
long bytes_to_host, bytes_to_device[8];
void (*on_launch)(const char *name, const char *image, int device, unsigned *sizes, void **args);

static long used = 4096, other_bytes;
static __thread long current = 1;  // A context is its device plus one.

static int setting(const char *name) { return atoi(getenv(name)); }
static int capability(void) { return setting("STAND_IN_CAPABILITY"); }

static int allocate(void **pointer, size_t size) {
  if (!arena) arena = mmap(0, ARENA, 3, MAP_SHARED, open(getenv("STAND_IN_MEMORY"), O_RDWR), 0);
  long at = __sync_fetch_and_add(&used, (size + 4095) & ~4095L);
  *pointer = arena + at;
  return at + size > ARENA ? 2 : 0;
}

#define GIVES(name, type, value) int name(type *result) { *result = (value); return 0; }
#define HANDLE(name) GIVES(name, void *, calloc(1, 8))
#define ALLOCATES(name) int name(void **pointer, size_t size) { return allocate(pointer, size); }
#define COPIES(name, counter) int name(void *to, void *from, size_t size) { \
  memmove(to, from, size); __sync_fetch_and_add(&counter, size); return 0; }
#define FILLS(name, type) int name(type *to, type value, size_t count) { \
  while (count--) to[count] = value; return 0; }

GIVES(cuDriverGetVersion, int, 12080) GIVES(cudaDriverGetVersion, int, 12080)
GIVES(cudaRuntimeGetVersion, int, 12050)
GIVES(cuDeviceGetCount, int, setting("STAND_IN_DEVICES"))
GIVES(cudaGetDeviceCount, int, setting("STAND_IN_DEVICES"))
GIVES(cuCtxGetCurrent, long, current) GIVES(cuCtxGetDevice, int, current - 1)
GIVES(cudaGetDevice, int, current - 1) GIVES(cuDeviceTotalMem_v2, size_t, MEMORY)
GIVES(cuDeviceCanAccessPeer, int, 0) GIVES(cuFuncGetAttribute, int, 0)
GIVES(cuEventElapsedTime, float, 1)
GIVES(cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, int, 1)
GIVES(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, int, 1)
HANDLE(cuStreamCreate) HANDLE(cuStreamCreateWithPriority) HANDLE(cuEventCreate)
HANDLE(cuModuleLoadFatBinary) HANDLE(cuModuleLoadData) HANDLE(cuMemCreate) GIVES(cuMemGetAllocationGranularity, size_t, 4096)
ALLOCATES(cuMemAlloc_v2) ALLOCATES(cuMemAddressReserve) ALLOCATES(cuMemHostAlloc)
COPIES(cuMemcpyHtoD_v2, bytes_to_device[current - 1])
COPIES(cuMemcpyHtoDAsync_v2, bytes_to_device[current - 1])
COPIES(cuMemcpyDtoD_v2, other_bytes) COPIES(cuMemcpyDtoDAsync_v2, other_bytes)
COPIES(cudaMemcpyAsync, other_bytes)
COPIES(cuMemcpyDtoH_v2, bytes_to_host) COPIES(cuMemcpyDtoHAsync_v2, bytes_to_host)
FILLS(cuMemsetD8_v2, uint8_t) FILLS(cuMemsetD8Async, uint8_t) FILLS(cudaMemsetAsync, uint8_t)
FILLS(cuMemsetD32_v2, uint32_t) FILLS(cuMemsetD32Async, uint32_t)

int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return 0; }
int cuDeviceGetName(char *name, int size) { snprintf(name, size, "Stand-in"); return 0; }
int cuDeviceGetPCIBusId(char *id, int size, int device) {
  snprintf(id, size, "0000:0%d:00.0", device);
  return 0;
}
int cuDevicePrimaryCtxRetain(long *context, int device) { *context = device + 1; return 0; }
int cuDevicePrimaryCtxGetState(int device, int *flags, int *active) { return *flags = *active = 0; }
int cuCtxSetCurrent(long context) { current = context; return 0; }
int cudaSetDevice(int device) { current = device + 1; return 0; }
int cuMemGetInfo_v2(size_t *free, size_t *total) { *free = *total = MEMORY; return 0; }
int cuGetErrorName(int error, char **text) { *text = "stand-in"; return 0; }
int cuGetErrorString(int error, char **text) { *text = "stand-in"; return 0; }

int cuDeviceGetAttribute(int *value, int attribute) {
  static const int known[] = {
    [1] = 1024, [2] = 1024, [3] = 1024, [4] = 64, [5] = 2147483647, [6] = 65535, [7] = 65535,
    [8] = 49152, [10] = 32, [12] = 65536, [13] = 1400000, [16] = 108, [36] = 1200000,
    [37] = 5120, [38] = 40 << 20, [39] = 2048, [81] = 167936, [82] = 65536, [97] = 166912,
    [102] = 1, [106] = 32, [255] = 0,
  };
  *value = attribute == 75 ? capability() / 10 : attribute == 76 ? capability() % 10
                                                                 : known[attribute];
  return 0;
}

int cudaDeviceGetAttribute(int *value, int name) { return cuDeviceGetAttribute(value, name); }

int cudaFuncGetAttributes(int *attributes) {
  memset(attributes, 0, 144);
  attributes[6] = 1024;  // The most threads in a block.
  return 0;
}

int cudaGetDeviceProperties_v2(int *properties) {
  // Each field of cudaDeviceProp that is read, as its offset in bytes and its attribute.
  static const int fields[][2] = {{296, 8}, {308, 10}, {320, 1}, {324, 2}, {336, 5}, {360, 75},
                                  {364, 76}, {388, 16}, {624, 39}};
  memset(properties, 0, 1032);
  for (int i = 0; i < 9; i++) cuDeviceGetAttribute(properties + fields[i][0] / 4, fields[i][1]);
  return 0;
}

int cuModuleLoadDataEx(char **module, char *image) {
  *module = strdup(image);
  return strstr(image, "weightbook_") ? load_error : 0;
}
int cuModuleGetFunction(Function **function, char *module, char *name) {
  *function = malloc(sizeof(Function));
  **function = (Function){strdup(name), module};
  return 0;
}
int cuModuleGetGlobal_v2(void **pointer, size_t *size) {
  if (size) *size = 1 << 20;
  return allocate(pointer, 1 << 20);
}

int cuLaunchKernel(Function *function, unsigned x, unsigned y, unsigned z, unsigned threads_x,
                   unsigned threads_y, unsigned threads_z, unsigned shared, void *stream,
                   void **args) {
  unsigned sizes[] = {x, y, z, threads_x, threads_y, threads_z, shared};
  if (!function || strncmp(function->name, "weightbook_", 11)) return 0;
  if (on_launch && !launch_error)
    on_launch(function->name, function->image, current - 1, sizes, args);
  return launch_error;
}
int cuLaunchKernelEx(unsigned *c, Function *function, void **args) {
  return cuLaunchKernel(function, c[0], c[1], c[2], c[3], c[4], c[5], c[6], 0, args);
}
int cuLaunchHostFunc(void *stream, void (*function)(void *), void *data) {
  function(data);
  return 0;
}
int cuPointerGetAttribute(void *value, int attribute) {
  if (attribute == 1) *(long *)value = current;  // The context that owns it.
  if (attribute == 9) *(int *)value = 0;  // Its device: the first, so that no copy needs a peer.
  if (attribute == 2) *(int *)value = 2;  // It is device memory.
  return 0;
}

HANDLE(cudnnCreate)
int cudnnGetProperty(int part, int *value) { *value = part ? 99 : 9; return 0; }

#define OK(name) int name(void) { return 0; }
OK(__cudaPopCallConfiguration) OK(__cudaPushCallConfiguration) OK(__cudaRegisterFatBinary)
OK(__cudaRegisterFatBinaryEnd) OK(__cudaRegisterFunction) OK(__cudaRegisterVar)
OK(__cudaUnregisterFatBinary) OK(cuCtxGetStreamPriorityRange) OK(cuCtxSynchronize)
OK(cuEventDestroy_v2) OK(cuEventQuery) OK(cuEventRecord) OK(cuFuncSetAttribute)
OK(cuFuncSetCacheConfig) OK(cuInit) OK(cuMemAddressFree) OK(cuMemFreeHost) OK(cuMemMap)
OK(cuMemRelease) OK(cuMemSetAccess) OK(cuMemUnmap) OK(cuModuleUnload) OK(cuStreamDestroy_v2)
OK(cuStreamIsCapturing) OK(cuStreamQuery) OK(cuStreamSynchronize) OK(cuStreamWaitEvent)
OK(cudaDeviceGetStreamPriorityRange) OK(cudaGetLastError) OK(cudaLaunchKernel)
OK(cudaPeekAtLastError) OK(cudnnDestroy) OK(cudnnSetStream) OK(nvmlDeviceGetCurrPcieLinkGeneration)
OK(nvmlDeviceGetCurrPcieLinkWidth) OK(nvmlDeviceGetFieldValues) OK(nvmlDeviceGetHandleByPciBusId_v2)
OK(nvmlDeviceGetNvLinkState) OK(nvmlInit_v2) OK(nvmlSystemGetDriverVersion)
