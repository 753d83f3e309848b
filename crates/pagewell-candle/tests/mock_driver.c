/* A CUDA driver for one device, which runs no kernel but the check mode's. Its memory is the host's, and it maps pages
 * only if MOCK_CAN_MAP is in the environment. Processes whose MOCK_CARD names the same file share a card that can fill up.
 *
 * Work waits in its stream's queue until something synchronises, and the oldest stream then runs
 * first, unless a host function delays it. So memory that is reused too early ends with the wrong bytes. */

#include <fcntl.h>
#include <malloc.h>
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

enum { OK, INVALID_VALUE, OUT_OF_MEMORY, INVALID_CONTEXT = 201, NOT_READY = 600, IMPLICIT = 906 };
enum { WARP_SIZE = 10, MAJOR = 75, MAPPING_SUPPORTED = 102, MEMORY_POOLS_SUPPORTED = 115, MAPS_HOST = 141 };
enum { MOST = 8192, GRANULARITY = 2 << 20 };

typedef struct Stream Stream;
typedef struct { Stream *stream; size_t position; } Event;
/* A fill, a copy, or a wait for an event. */
typedef struct { char *to; const char *from; int byte; size_t size; Event after; } Work;
struct Stream { Work *work; size_t done, count, capture_from; int capturing, destroyed, delayed, blocking; void *context; };

static pthread_mutex_t lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static Stream streams[MOST], *const legacy = streams;
static size_t stream_count = 1;
static void *pooled[MOST];
static __thread void *context, *pushed[8];
static __thread int depth;
static __thread Stream *per_thread;

/* For tests to read or set: how often the context was opened, what allocating fails with, and
 * something to call while the context is synchronised. */
int mock_opened, mock_failure;
void (*mock_on_synchronise)(void);

static void unlock(int *unused) { (void)unused, pthread_mutex_unlock(&lock); }
#define LOCKED __attribute__((cleanup(unlock))) int locked = pthread_mutex_lock(&lock)
/* Turns a handle into its stream. The built-in ones need a context. */
#define RESOLVE(s) \
    LOCKED; \
    if ((uintptr_t)s <= 2 && !context) return INVALID_CONTEXT; \
    if ((uintptr_t)s == 2 && !per_thread) per_thread = &streams[stream_count++]; \
    s = (uintptr_t)s < 2 ? legacy : (uintptr_t)s == 2 ? per_thread : s; \
    if (s->destroyed) abort()

static void run(Stream *s, size_t end) {
    while (s && s->done < end) {
        Work work = s->work[s->done++];
        run(work.after.stream, work.after.position);
        if (work.from) memcpy(work.to, work.from, work.size);
        else if (work.size) memset(work.to, work.byte, work.size);
    }
}

static size_t submitted(Stream *s) { return s->capturing ? s->capture_from : s->count; }

static int queue(Stream *s, Work work) {
    s->work = realloc(s->work, (s->count + 1) * sizeof work);
    s->work[s->count++] = work;
    return OK;
}

int cuCtxSynchronize(void) {
    if (mock_on_synchronise) mock_on_synchronise();
    LOCKED;
    for (int delayed = 0; delayed < 2; delayed++)
        for (Stream *s = streams; s < streams + stream_count; s++)
            if (s->delayed == delayed) run(s, submitted(s)), s->delayed = 0;
    return OK;
}

/* The bytes in use on a shared card, and the file that has that number. */
static _Atomic int64_t *used;
static struct stat card;
static const int64_t capacity = (int64_t)1 << 32;

__attribute__((constructor)) static void open_card(void) {
    int file = getenv("MOCK_CARD") ? open(getenv("MOCK_CARD"), O_RDWR | O_CLOEXEC) : -1;
    if (file >= 0 && !ftruncate(file, sizeof *used) && !fstat(file, &card))
        used = mmap(0, sizeof *used, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
}

static int take(int64_t size) { return used && (*used += size) > capacity ? *used -= size, OUT_OF_MEMORY : OK; }
int cuDeviceGetUuid_v2(uint64_t *out) { return out[0] = card.st_dev, out[1] = card.st_ino, used ? OK : INVALID_VALUE; }

#define SUCCEEDS(name) int name(void) { return OK; }
SUCCEEDS(cuInit) SUCCEEDS(cuDevicePrimaryCtxRelease_v2) SUCCEEDS(cuCtxDestroy_v2)
SUCCEEDS(cuThreadExchangeStreamCaptureMode) SUCCEEDS(cuEventDestroy_v2) SUCCEEDS(cuGraphDestroy)
SUCCEEDS(cuGraphExecDestroy) SUCCEEDS(cuUserObjectCreate) SUCCEEDS(cuUserObjectRelease)
SUCCEEDS(cuGraphRetainUserObject) SUCCEEDS(cuGraphUpload) SUCCEEDS(cuMemSetAccess)
SUCCEEDS(cuCtxGetStreamPriorityRange) SUCCEEDS(cuModuleLoadData) SUCCEEDS(cuModuleGetFunction)
SUCCEEDS(cuModuleUnload)
#define ABSENT(name) int name(void) { abort(); }
ABSENT(cuMemcpyPeerAsync) ABSENT(cuGreenCtxDestroy) ABSENT(cuDeviceCanAccessPeer)
ABSENT(cuCtxEnablePeerAccess) ABSENT(cuIpcGetMemHandle) ABSENT(cuIpcOpenMemHandle_v2)
ABSENT(cuIpcCloseMemHandle) ABSENT(cuMemExportToShareableHandle)
ABSENT(cuMemImportFromShareableHandle)

int cuGetErrorString(int code, const char **out) { return (void)code, *out = "an error", OK; }
int cuDeviceGetCount(int *out) { return *out = 1, OK; }
int cuDeviceGet(int *out) { return *out = 0, OK; }
int cuCtxGetDevice(int *out) { return *out = 0, context ? OK : INVALID_CONTEXT; }
int cuDeviceGetName(char *out) { return strcpy(out, "mock"), OK; }
int cuDeviceGetPCIBusId(void) { return INVALID_VALUE; }
int cuDeviceGetLuid(void) { return INVALID_VALUE; }
int cuDriverGetVersion(int *out) { return *out = 13000, OK; }
int cuDeviceTotalMem_v2(size_t *out) { return *out = capacity, OK; }
int cuMemGetInfo_v2(size_t *left, size_t *total) { return *total = capacity, *left = capacity - (used ? *used : 0), OK; }
int cuDevicePrimaryCtxRetain(void **out) { return mock_opened++, *out = &lock, OK; }
int cuCtxGetCurrent(void **out) { return *out = context, OK; }
int cuCtxSetCurrent(void *new) { return context = new, OK; }
int cuCtxPushCurrent_v2(void *new) { return pushed[depth++] = context, context = new, OK; }
int cuCtxPopCurrent_v2(void) { return context = pushed[--depth], OK; }

int cuDeviceGetAttribute(int *out, int which) {
    if (which == MAPPING_SUPPORTED || which == MAPS_HOST) return *out = getenv("MOCK_CAN_MAP") != NULL, OK;
    return *out = which == WARP_SIZE ? 32 : which == MAJOR ? 9 : which == MEMORY_POOLS_SUPPORTED, OK;
}

int cuMemAlloc_v2(void **out, size_t size) {
    *out = aligned_alloc(512, size);
    return take(malloc_usable_size(*out)) ? free(*out), OUT_OF_MEMORY : mock_failure;
}
int cuMemFree_v2(void *memory) { return take(-malloc_usable_size(memory)), free(memory), OK; }

int cuMemHostAlloc(void **out, size_t size) { return *out = aligned_alloc(512, size), OK; }
int cuMemAllocHost_v2(void **out, size_t size) { return cuMemHostAlloc(out, size); }
int cuMemFreeHost(void *memory) { return free(memory), OK; }

/* A frame is a file in memory. Work that touches an unmapped address ends the program. */
static const uint64_t ON_HOST = (uint64_t)1 << 32;
enum { NOTHING = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE };
int cuMemGetAllocationGranularity(size_t *out) { return *out = GRANULARITY, OK; }
int cuMemAddressReserve(void **out, size_t size) { return *out = mmap(0, size, 0, NOTHING, -1, 0), OK; }
int cuMemAddressFree(void *at, size_t size) { return munmap(at, size); }
int cuMemRelease(uint64_t frame) { return take(frame & ON_HOST ? 0 : -lseek(frame, 0, SEEK_END)), close(frame); }
int cuMemUnmap(void *at, size_t size) { return mmap(at, size, 0, NOTHING | MAP_FIXED, -1, 0) != at; }

int cuMemCreate(uint64_t *out, size_t size, const int *properties) {
    uint64_t on_host = properties[2] == 3 ? ON_HOST : 0;
    if (mock_failure) return mock_failure;
    return !on_host && take(size) ? OUT_OF_MEMORY : ftruncate(*out = memfd_create("frame", 0) | on_host, size);
}

int cuMemMap(void *at, size_t size, size_t offset, uint64_t frame) {
    return mmap(at, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, frame, offset) != at;
}

int cuMemAllocAsync(void **out, size_t size) {
    LOCKED;
    size_t at = 0;
    while (pooled[at]) at++;
    return *out = pooled[at] = size ? malloc(size) : NULL, OK;
}

/* It refuses what it did not allocate, and never reuses memory. */
int cuMemFreeAsync(void *memory) {
    LOCKED;
    for (size_t at = 0; at < MOST; at++)
        if (pooled[at] == memory) return pooled[at] = NULL, OK;
    return INVALID_VALUE;
}

static int create_stream(Stream **out, unsigned flags) {
    LOCKED;
    return *(*out = &streams[stream_count++]) = (Stream){.context = context, .blocking = !flags}, OK;
}
int cuStreamCreate(Stream **out, unsigned flags) { return create_stream(out, flags); }
int cuStreamCreateWithPriority(Stream **out, unsigned flags) { return create_stream(out, flags); }
int cuLaunchHostFunc(Stream *s) { RESOLVE(s); return s->delayed = 1, OK; }
int cuStreamGetCtx(Stream *s, void **out) { RESOLVE(s); return *out = s->context ? s->context : context, OK; }
int cuStreamGetId(Stream *s, uint64_t *out) { RESOLVE(s); return *out = s - streams, OK; }
int cuStreamDestroy_v2(Stream *s) { RESOLVE(s); return s->destroyed = 1, OK; }
int cuStreamQuery(Stream *s) { RESOLVE(s); return s->done == s->count ? OK : NOT_READY; }
int cuStreamSynchronize(Stream *s) { RESOLVE(s); return run(s, s->count), OK; }
int cuStreamWaitEvent(Stream *s, Event *e) { RESOLVE(s); return queue(s, (Work){.after = *e}); }

int cuMemsetD8Async(char *to, unsigned char byte, size_t size, Stream *s) {
    RESOLVE(s);
    return queue(s, (Work){.to = to, .byte = byte, .size = size});
}

int cuMemcpyDtoDAsync_v2(char *to, const char *from, size_t size, Stream *s) {
    RESOLVE(s);
    return queue(s, (Work){.to = to, .from = from, .size = size});
}

#define COPIES(name) \
    int name(char *to, const char *from, size_t size, Stream *s) { return cuMemcpyDtoDAsync_v2(to, from, size, s); }
COPIES(cuMemcpyAsync) COPIES(cuMemcpyHtoDAsync_v2)

int cuMemcpyDtoHAsync_v2(char *to, const char *from, size_t size, Stream *s) {
    return cuMemcpyDtoDAsync_v2(to, from, size, s) || cuStreamSynchronize(s);
}

/* The check mode's kernel: each block flags its piece if any byte there is not 0xff. */
typedef struct { const unsigned char *bytes; uint64_t size, has_changed; } Piece;
typedef unsigned Size;
int cuLaunchKernel(void *kernel, Size blocks, Size y, Size z, Size threads, Size ty, Size tz, Size shared,
                   Stream *s, Piece ***arguments) {
    (void)kernel, (void)y, (void)z, (void)threads, (void)ty, (void)tz, (void)shared;
    RESOLVE(s);
    if (s->capturing) abort();
    run(s, s->count);
    for (Piece *it = **arguments; it < **arguments + blocks; it++)
        it->has_changed = it->bytes[0] != 0xff || memcmp(it->bytes, it->bytes + 1, it->size - 1);
    return OK;
}

int cuEventCreate(Event **out) { return *out = calloc(1, sizeof **out), OK; }
int cuEventQuery(Event *e) { LOCKED; return e->stream->done >= e->position ? OK : NOT_READY; }
int cuEventSynchronize(Event *e) { LOCKED; return run(e->stream, e->position), OK; }

/* The legacy stream comes after the work of the others, and a blocking stream after its work. */
int cuEventRecord(Event *e, Stream *s) {
    RESOLVE(s);
    if (s->capturing) abort();
    for (size_t at = 1; s == legacy && at < stream_count; at++)
        if (streams[at].done < submitted(&streams[at]))
            queue(s, (Work){.after = {&streams[at], submitted(&streams[at])}});
    if (s->blocking && s->done == s->count && legacy->done < legacy->count) s = legacy;
    return *e = (Event){s, s->count}, OK;
}

/* On the real driver, this invalidates every capture. */
int cuCtxRecordEvent(void *unused, Event *e) {
    LOCKED;
    for (Stream *s = streams; s < streams + stream_count; s++)
        if (s->capturing) abort();
    return (void)unused, cuEventRecord(e, NULL);
}

int cuStreamIsCapturing(Stream *s, int *out) {
    RESOLVE(s);
    return *out = s->capturing, s == legacy && per_thread && per_thread->capturing ? IMPLICIT : OK;
}

int cuStreamGetCaptureInfo_v2(Stream *s, int *status, uint64_t *id, Stream **graph) {
    RESOLVE(s);
    return *status = s->capturing, *id = s - streams, *graph = s, OK;
}

int cuStreamBeginCapture_v2(Stream *s) {
    RESOLVE(s);
    return s->capturing = 1, s->capture_from = s->count, OK;
}

/* A graph is a stream that never runs itself. */
int cuStreamEndCapture(Stream *s, Stream **graph) {
    RESOLVE(s);
    *graph = calloc(1, sizeof **graph);
    for (size_t at = s->capture_from; at < s->count; at++) queue(*graph, s->work[at]);
    return s->capturing = 0, s->count = s->capture_from, OK;
}

int cuGraphGetNodes(Stream *graph, void *nodes, size_t *count) { return (void)graph, (void)nodes, *count = 0, OK; }
int cuGraphInstantiateWithFlags(Stream **out, Stream *graph) { return *out = graph, OK; }

int cuGraphLaunch(Stream *graph, Stream *s) {
    RESOLVE(s);
    for (size_t at = 0; at < graph->count; at++) queue(s, graph->work[at]);
    return OK;
}
