/* WebAssembly. An instance holds one model, and JavaScript drops all of its memory and threads at once. */
#include "builtins.c"
#include "heap.c"

#define STACK_BYTES (1 << 18) /* As in linking.py. */

typedef char PathChar;

/* From web/js/wasm.js. A thread may start late, or never: the caller alone can finish any launch. */
void start_thread(Thread *thread, void *stack_top);
uint32_t entropy(void);

static Mapping given_weights;
static void *last_error;

/* Returns NULL if it fails. */
FerruleModel *ferrule_open_memory(const char *weights, size_t bytes, size_t threads) {
    FerruleModel *model;
    given_weights = (Mapping){weights, bytes};
    ferrule_open("", &(FerruleOptions){.size = sizeof(FerruleOptions), .threads = threads}, &model);
    return model;
}

void ferrule_enter_thread(Thread *thread) { thread->body(thread->argument); }

static bool system_map_file(const char *path, Mapping *mapping) {
    *mapping = given_weights;
    return true;
}

static void system_unmap_file(Mapping *mapping) {}

static bool system_own_path(char path[MAX_PATH_BYTES]) { return false; }

static void *system_hold_library(void) { return NULL; }

static void system_drop_library(void *library) {}

static void *system_allocate_pages(size_t bytes) { return calloc(1, bytes); }

static void system_free_pages(void *pages, size_t bytes) { free(pages); }

static uint64_t system_memory_bytes(void) {
    uint64_t left = ((uint64_t)1 << 32) - given_weights.bytes;
    return left < SIZE_MAX / 2 ? left : SIZE_MAX / 2;
}

static size_t system_usable_cores(void) { return 1; }

static int64_t system_process_id(void) { return 1; }

static uint64_t system_entropy(void) { return (uint64_t)entropy() << 32 | entropy(); }

static int64_t system_yield(void) { return 0; }

static bool system_start_thread(Thread *thread) {
    char *stack = malloc(STACK_BYTES);
    if (stack) start_thread(thread, stack + STACK_BYTES);
    return stack;
}

static void system_join_thread(Thread *thread) {}

static void monitor_create(Monitor *monitor) { *monitor = (Monitor){0}; }

static void monitor_destroy(Monitor *monitor) {}

/* It spins, because a page's main thread may not wait. */
static void monitor_enter(Monitor *monitor) {
    while (SWAP(monitor->lock, 1)) continue;
}

static void monitor_leave(Monitor *monitor) { STORE(monitor->lock, 0); }

static void monitor_wait(Monitor *monitor) {
    int *wakes = (int *)monitor->condition;
    int seen = LOAD(wakes);
    monitor_leave(monitor);
    __builtin_wasm_memory_atomic_wait32(wakes, seen, -1);
    monitor_enter(monitor);
}

static void monitor_wake_all(Monitor *monitor) {
    int *wakes = (int *)monitor->condition;
    ADD(wakes, 1);
    __builtin_wasm_memory_atomic_notify(wakes, UINT32_MAX);
}

static bool system_create_key(uint64_t *key) {
    *key = 0;
    return true;
}

static void system_delete_key(uint64_t key) {}

static void *system_get_local(uint64_t key) { return last_error; }

static bool system_set_local(uint64_t key, void *value) { return last_error = value; }
