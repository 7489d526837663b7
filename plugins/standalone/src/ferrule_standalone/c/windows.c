/* Windows 10 and later. */

#define IMPORT __declspec(dllimport)
#define INVALID_HANDLE ((void *)-1)
#define GENERIC_READ 0x80000000u
#define FOREVER 0xFFFFFFFFu
#define OUT_OF_INDEXES 0xFFFFFFFFu
enum { CP_UTF8 = 65001, SHARE_READ_AND_DELETE = 5, OPEN_EXISTING = 3, FILE_MAP_READ = 4 };
enum { PAGE_READONLY = 2, PAGE_READWRITE = 4, MEM_COMMIT_AND_RESERVE = 0x3000, MEM_RELEASE = 0x8000 };
enum { MODULE_BY_ADDRESS = 4, MODULE_BY_ADDRESS_UNCOUNTED = 6, RELATION_PROCESSOR_CORE = 0 };

typedef uint16_t PathChar;

typedef struct {
    uint32_t size;
    uint32_t load;
    uint64_t total_memory;
    uint64_t others[6];
} MemoryStatus;

typedef struct {
    uintptr_t mask;
    int32_t relation;
    uint64_t details[2];
} ProcessorInfo;

IMPORT int MultiByteToWideChar(unsigned page, uint32_t flags, const char *text, int bytes, PathChar *wide, int room);
IMPORT int WideCharToMultiByte(unsigned page, uint32_t flags, const PathChar *wide, int length, char *text, int room,
                               const char *substitute, int *was_substituted);
IMPORT void *CreateFileW(const PathChar *path, uint32_t access, uint32_t sharing, void *security, uint32_t creation,
                         uint32_t flags, void *model);
IMPORT int GetFileSizeEx(void *file, int64_t *bytes);
IMPORT void *CreateFileMappingW(void *file, void *security, uint32_t protection, uint32_t high, uint32_t low,
                                const PathChar *name);
IMPORT void *MapViewOfFile(void *section, uint32_t access, uint32_t high, uint32_t low, size_t bytes);
IMPORT int UnmapViewOfFile(const void *view);
IMPORT int CloseHandle(void *handle);
IMPORT int GetModuleHandleExW(uint32_t flags, const void *address, void **module);
IMPORT int FreeLibrary(void *module);
IMPORT uint32_t GetModuleFileNameW(void *module, PathChar *path, uint32_t room);
IMPORT void *VirtualAlloc(void *address, size_t bytes, uint32_t kind, uint32_t protection);
IMPORT int VirtualFree(void *address, size_t bytes, uint32_t kind);
IMPORT int GlobalMemoryStatusEx(MemoryStatus *status);
IMPORT int GetLogicalProcessorInformation(ProcessorInfo *entries, uint32_t *bytes);
IMPORT uint32_t GetCurrentProcessId(void);
IMPORT void GetSystemTimePreciseAsFileTime(uint64_t *time);
IMPORT int SwitchToThread(void);
IMPORT void *CreateThread(void *security, size_t stack, uint32_t (*body)(void *), void *argument, uint32_t flags,
                          uint32_t *id);
IMPORT uint32_t WaitForSingleObject(void *handle, uint32_t milliseconds);
IMPORT void AcquireSRWLockExclusive(void *lock);
IMPORT void ReleaseSRWLockExclusive(void *lock);
IMPORT int SleepConditionVariableSRW(void *condition, void *lock, uint32_t milliseconds, uint32_t flags);
IMPORT void WakeAllConditionVariable(void *condition);
IMPORT uint32_t FlsAlloc(void (*destroy)(void *));
IMPORT int FlsFree(uint32_t key);
IMPORT void *FlsGetValue(uint32_t key);
IMPORT int FlsSetValue(uint32_t key, void *value);

static bool system_map_file(const char *path, Mapping *mapping) {
    PathChar wide[MAX_PATH_BYTES];
    if (!MultiByteToWideChar(CP_UTF8, 0, path, -1, wide, MAX_PATH_BYTES)) return false;
    void *file = CreateFileW(wide, GENERIC_READ, SHARE_READ_AND_DELETE, NULL, OPEN_EXISTING, 0, NULL);
    if (file == INVALID_HANDLE) return false;
    int64_t bytes = -1;
    GetFileSizeEx(file, &bytes);
    void *section = bytes > 0 ? CreateFileMappingW(file, NULL, PAGE_READONLY, 0, 0, NULL) : NULL;
    *mapping = (Mapping){section ? MapViewOfFile(section, FILE_MAP_READ, 0, 0, 0) : NULL, (uint64_t)bytes};
    if (section) CloseHandle(section);
    CloseHandle(file);
    return mapping->data || bytes == 0;
}

static void system_unmap_file(Mapping *mapping) {
    if (mapping->data) UnmapViewOfFile(mapping->data);
}

static bool system_path_as_text(const PathChar *path, char text[MAX_PATH_BYTES]) {
    return WideCharToMultiByte(CP_UTF8, 0, path, -1, text, MAX_PATH_BYTES, NULL, NULL);
}

static bool system_own_path(char path[MAX_PATH_BYTES]) {
    void *module;
    PathChar wide[MAX_PATH_BYTES];
    if (!GetModuleHandleExW(MODULE_BY_ADDRESS_UNCOUNTED, (const void *)system_own_path, &module)) return false;
    return GetModuleFileNameW(module, wide, MAX_PATH_BYTES) && system_path_as_text(wide, path);
}

static void *system_hold_library(void) {
    void *module;
    return GetModuleHandleExW(MODULE_BY_ADDRESS, (const void *)system_hold_library, &module) ? module : NULL;
}

static void system_drop_library(void *library) {
    if (library) FreeLibrary(library);
}

static void *system_allocate_pages(size_t bytes) {
    return VirtualAlloc(NULL, bytes, MEM_COMMIT_AND_RESERVE, PAGE_READWRITE);
}

static void system_free_pages(void *pages, size_t bytes) { VirtualFree(pages, 0, MEM_RELEASE); }

static uint64_t system_memory_bytes(void) {
    MemoryStatus status = {.size = sizeof status};
    return GlobalMemoryStatusEx(&status) ? status.total_memory : UINT64_MAX;
}

static size_t system_usable_cores(void) {
    uint32_t bytes = 0;
    GetLogicalProcessorInformation(NULL, &bytes);
    ProcessorInfo *entries = malloc(bytes);
    size_t count = 0;
    if (entries && GetLogicalProcessorInformation(entries, &bytes)) {
        for (size_t n = 0; n < bytes / sizeof *entries; n++) count += entries[n].relation == RELATION_PROCESSOR_CORE;
    }
    free(entries);
    return count;
}

static int64_t system_process_id(void) { return GetCurrentProcessId(); }

static uint64_t system_entropy(void) {
    uint64_t now;
    GetSystemTimePreciseAsFileTime(&now);
    return now ^ (uint64_t)GetCurrentProcessId() << 40;
}

static int64_t system_yield(void) { return SwitchToThread(); }

static uint32_t enter_thread(void *data) {
    Thread *thread = data;
    thread->body(thread->argument);
    return 0;
}

static bool system_start_thread(Thread *thread) {
    thread->handle = CreateThread(NULL, 0, enter_thread, thread, 0, NULL);
    return thread->handle;
}

static void system_join_thread(Thread *thread) {
    WaitForSingleObject(thread->handle, FOREVER);
    CloseHandle(thread->handle);
}

static void monitor_create(Monitor *monitor) { *monitor = (Monitor){0}; }

static void monitor_destroy(Monitor *monitor) {}

static void monitor_enter(Monitor *monitor) { AcquireSRWLockExclusive(monitor->lock); }

static void monitor_leave(Monitor *monitor) { ReleaseSRWLockExclusive(monitor->lock); }

static void monitor_wait(Monitor *monitor) { SleepConditionVariableSRW(monitor->condition, monitor->lock, FOREVER, 0); }

static void monitor_wake_all(Monitor *monitor) { WakeAllConditionVariable(monitor->condition); }

#if FERRULE_STATIC
#define FREE_IN_C_LIBRARY free
#else
/* In a DLL, `free` is a jump that goes when the DLL is unloaded. This is where it leads. */
extern void (*__imp_free)(void *data);
#define FREE_IN_C_LIBRARY __imp_free
#endif

static bool system_create_key(uint64_t *key) {
    *key = FlsAlloc(FREE_IN_C_LIBRARY);
    return *key != OUT_OF_INDEXES;
}

static void system_delete_key(uint64_t key) { FlsFree((uint32_t)key); }

static void *system_get_local(uint64_t key) { return FlsGetValue((uint32_t)key); }

static bool system_set_local(uint64_t key, void *value) { return FlsSetValue((uint32_t)key, value); }

#if !FERRULE_STATIC
/* A program has these two from its compiler's start-up code, which this DLL does without. */
int _fltused;

/* Touches each page of a stack frame of rax bytes in turn, since Windows grows a stack only a page at a time. */
__attribute__((naked, used)) void __chkstk(void) {
    __asm__("push %rcx\n push %rax\n lea 24(%rsp), %rcx\n"
            "1: cmp $4096, %rax\n jb 2f\n"
            "sub $4096, %rcx\n test %rcx, (%rcx)\n sub $4096, %rax\n jmp 1b\n"
            "2: sub %rax, %rcx\n test %rcx, (%rcx)\n pop %rax\n pop %rcx\n ret");
}
#endif
