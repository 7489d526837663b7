/* onnxruntime's statuses, options, allocator and environment. Its structs are opaque, so these are our own. */

#define ORT_VERSION "1.24.0"
#define ORT_KNOWN_API 24

enum { ORT_FAIL = 1, ORT_INVALID_ARGUMENT = 2, ORT_NO_SUCHFILE = 3, ORT_NOT_IMPLEMENTED = 9 };
enum { ONNX_TYPE_TENSOR = 1, ORT_DEVICE_CPU = 0 };

typedef struct {
    int code;
    char *message;
} OrtStatus;

typedef struct {
    char name[64];
    int allocator_type;
    int id;
    int memory_type;
} OrtMemoryInfo;

/* Callers read and fill this one, so it has onnxruntime's layout. */
typedef struct OrtAllocator {
    uint32_t version;
    void *(*allocate)(struct OrtAllocator *self, size_t bytes);
    void (*free)(struct OrtAllocator *self, void *data);
    const OrtMemoryInfo *(*info)(const struct OrtAllocator *self);
    void *(*reserve)(struct OrtAllocator *self, size_t bytes);
    void *optional[6];
} OrtAllocator;

typedef struct {
    int threads;
} OrtSessionOptions;

typedef struct {
    int64_t stop;
} OrtRunOptions;

static OrtStatus memory_is_out = {ORT_FAIL, "the system has no memory left"};

static OrtStatus *CreateStatus(int code, const char *message) {
    if (!message) message = "";
    OrtStatus *status = malloc(sizeof *status + strlen(message) + 1);
    if (!status) return &memory_is_out;
    *status = (OrtStatus){code, memcpy(status + 1, message, strlen(message) + 1)};
    return status;
}

static int GetErrorCode(const OrtStatus *status) { return status ? status->code : 0; }

static const char *GetErrorMessage(const OrtStatus *status) { return status ? status->message : ""; }

static void ReleaseStatus(OrtStatus *status) {
    if (status != &memory_is_out) free(status);
}

static OrtStatus *refusal(int code, const char *format, ...) {
    Text text = {0};
    va_list values;
    va_start(values, format);
    put_values(&text, format, values);
    va_end(values);
    return CreateStatus(code, text.bytes);
}

static OrtStatus *as_ort_status(FerruleStatus status) {
    switch (status) {
    case FERRULE_OK: return NULL;
    case FERRULE_INVALID_ARGUMENT:
    case FERRULE_NOT_COMPILED:
    case FERRULE_BUFFER_TOO_SMALL: return CreateStatus(ORT_INVALID_ARGUMENT, ferrule_last_error());
    case FERRULE_NO_SUCH_FILE: return CreateStatus(ORT_NO_SUCHFILE, ferrule_last_error());
    default: return CreateStatus(ORT_FAIL, ferrule_last_error());
    }
}

/* Stores a copy on the heap at `out`, which points to a pointer. */
static OrtStatus *hand_out(const void *object, size_t bytes, void *out) {
    void *copy = malloc(bytes);
    if (!copy) return &memory_is_out;
    *(void **)out = memcpy(copy, object, bytes);
    return NULL;
}

static OrtStatus *hand_out_text(const char *text, OrtAllocator *allocator, char **out) {
    char *copy = allocator->allocate(allocator, strlen(text) + 1);
    if (!copy) return &memory_is_out;
    *out = memcpy(copy, text, strlen(text) + 1);
    return NULL;
}

/* For an object that has no state. */
static OrtStatus *hand_out_token(void **out) {
    static char token;
    *out = &token;
    return NULL;
}

static OrtStatus *CreateEnv(int level, const char *id, void **out) { return hand_out_token(out); }

static OrtStatus *CreateEnvWithCustomLogger(void *log, void *state, int level, const char *id, void **out) {
    return hand_out_token(out);
}

static OrtStatus *CreateEnvWithGlobalThreadPools(int level, const char *id, const void *threading, void **out) {
    return hand_out_token(out);
}

static OrtStatus *CreateEnvWithOptions(const void *options, void **out) { return hand_out_token(out); }

static OrtStatus *CreateThreadingOptions(void **out) { return hand_out_token(out); }

/* Only functions that are not implemented read such pairs, so none are kept. */
static void CreateKeyValuePairs(void **out) { hand_out_token(out); }

static void GetKeyValuePairs(const void *pairs, void **keys, void **values, size_t *count) {
    *keys = NULL;
    *values = NULL;
    *count = 0;
}

static const char *GetBuildInfoString(void) { return "One model, compiled by Ferrule"; }

static OrtStatus *GetAvailableProviders(char ***names, int *count) {
    static char *providers[] = {"CPUExecutionProvider"};
    *names = providers;
    *count = 1;
    return NULL;
}

static OrtStatus *CreateSessionOptions(OrtSessionOptions **out) {
    return hand_out(&(OrtSessionOptions){0}, sizeof **out, out);
}

static OrtStatus *CloneSessionOptions(const OrtSessionOptions *options, OrtSessionOptions **out) {
    return hand_out(options, sizeof **out, out);
}

static OrtStatus *SetIntraOpNumThreads(OrtSessionOptions *options, int threads) {
    options->threads = threads;
    return NULL;
}

static OrtStatus *CreateRunOptions(OrtRunOptions **out) { return hand_out(&(OrtRunOptions){0}, sizeof **out, out); }

static OrtStatus *RunOptionsSetTerminate(OrtRunOptions *options) {
    ferrule_stop(&options->stop);
    return NULL;
}

static OrtStatus *RunOptionsUnsetTerminate(OrtRunOptions *options) {
    STORE(&options->stop, 0);
    return NULL;
}

static const OrtMemoryInfo host_memory = {.name = "Cpu"};

/* Bindings describe other devices' memory when they start, so it is refused only where it is used. */
static OrtStatus *require_host(const OrtMemoryInfo *info) {
    if (!info || !strcmp(info->name, host_memory.name)) return NULL;
    return refusal(ORT_INVALID_ARGUMENT, "this library has only the memory 'Cpu', and not %q", info->name);
}

static OrtStatus *CreateMemoryInfo(const char *name, int allocator_type, int id, int memory_type, OrtMemoryInfo **out) {
    OrtMemoryInfo info = {"", allocator_type, id, memory_type};
    if (strlen(name) >= sizeof info.name) return refusal(ORT_INVALID_ARGUMENT, "no memory has the name %q", name);
    memcpy(info.name, name, strlen(name));
    return hand_out(&info, sizeof info, out);
}

static OrtStatus *CreateCpuMemoryInfo(int allocator_type, int memory_type, OrtMemoryInfo **out) {
    return CreateMemoryInfo(host_memory.name, allocator_type, 0, memory_type, out);
}

/* Defines a function that stores one fact about an object. */
#define GETTER(name, Object, Fact, fact)                                                                               \
    static OrtStatus *name(const Object *object, Fact *out) {                                                          \
        *out = fact;                                                                                                   \
        return NULL;                                                                                                   \
    }

GETTER(MemoryInfoGetName, OrtMemoryInfo, const char *, object->name)
GETTER(MemoryInfoGetId, OrtMemoryInfo, int, object->id)
GETTER(MemoryInfoGetMemType, OrtMemoryInfo, int, object->memory_type)
GETTER(MemoryInfoGetType, OrtMemoryInfo, int, object->allocator_type)
GETTER(AllocatorGetInfo, OrtAllocator, const OrtMemoryInfo *, object->info(object))

static void MemoryInfoGetDeviceType(const OrtMemoryInfo *info, int *out) { *out = ORT_DEVICE_CPU; }

static OrtStatus *CompareMemoryInfo(const OrtMemoryInfo *a, const OrtMemoryInfo *b, int *out) {
    *out = memcmp(a, b, sizeof *a) ? -1 : 0;
    return NULL;
}

static void *heap_allocate(OrtAllocator *self, size_t bytes) { return malloc(bytes ? bytes : 1); }

static void heap_free(OrtAllocator *self, void *data) { free(data); }

static const OrtMemoryInfo *heap_info(const OrtAllocator *self) { return &host_memory; }

static OrtAllocator heap = {ORT_KNOWN_API, heap_allocate, heap_free, heap_info, heap_allocate};

static OrtStatus *GetAllocatorWithDefaultOptions(OrtAllocator **out) {
    *out = &heap;
    return NULL;
}

static OrtStatus *CreateAllocator(const void *session, const OrtMemoryInfo *info, OrtAllocator **out) {
    OrtStatus *status = require_host(info);
    return status ? status : GetAllocatorWithDefaultOptions(out);
}

static OrtStatus *AllocatorAlloc(OrtAllocator *allocator, size_t bytes, void **out) {
    *out = allocator->allocate(allocator, bytes);
    return *out || !bytes ? NULL : &memory_is_out;
}

static OrtStatus *AllocatorFree(OrtAllocator *allocator, void *data) {
    allocator->free(allocator, data);
    return NULL;
}
