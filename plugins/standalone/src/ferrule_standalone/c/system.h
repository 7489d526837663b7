/* All that the host needs of an operating system. Each target names the file that provides it. */
#pragma once

void *malloc(size_t bytes);
void *calloc(size_t count, size_t bytes);
void free(void *data);
void *memcpy(void *target, const void *source, size_t bytes);
void *memmove(void *target, const void *source, size_t bytes);
int memcmp(const void *a, const void *b, size_t bytes);
int strcmp(const char *a, const char *b);
size_t strlen(const char *text);

#define LOAD(address) __atomic_load_n(address, __ATOMIC_SEQ_CST)
#define STORE(address, value) __atomic_store_n(address, value, __ATOMIC_SEQ_CST)
#define ADD(address, value) __atomic_add_fetch(address, value, __ATOMIC_SEQ_CST)
#define SWAP(address, value) __atomic_exchange_n(address, value, __ATOMIC_SEQ_CST)
#define SWAP_IF(address, expected, value) __sync_bool_compare_and_swap(address, expected, value)

/* The structs of layout.h hold addresses in 64 bits, whatever the width of a pointer. */
#define AS_WORD(pointer) ((int64_t)(uintptr_t)(pointer))
#define AS_POINTER(word) ((void *)(uintptr_t)(word))

#define MAX_PATH_BYTES 4096

typedef struct {
    const char *data;
    uint64_t bytes;
} Mapping;

/* A lock and a condition, in room enough for any system's. */
typedef struct {
    int64_t lock[8];
    int64_t condition[8];
} Monitor;

typedef struct {
    void (*body)(void *argument);
    void *argument;
    void *handle;
} Thread;

/* Read-only, and shared with other processes. False if there is no such file to read. */
static bool system_map_file(const char *path, Mapping *mapping);
static void system_unmap_file(Mapping *mapping);
/* The path of the file that holds this code. */
static bool system_own_path(char path[MAX_PATH_BYTES]);
/* One more reference to the library that holds this code. NULL, which may be dropped too, if it is in no library. */
static void *system_hold_library(void);
static void system_drop_library(void *library);

/* Zeroed, and in huge pages where the system grants them. NULL if it refuses. */
static void *system_allocate_pages(size_t bytes);
static void system_free_pages(void *pages, size_t bytes);
static uint64_t system_memory_bytes(void);

static size_t system_usable_cores(void);
static int64_t system_process_id(void);
static uint64_t system_entropy(void);
static int64_t system_yield(void);
static bool system_start_thread(Thread *thread);
static void system_join_thread(Thread *thread);

static void monitor_create(Monitor *monitor);
static void monitor_destroy(Monitor *monitor);
static void monitor_enter(Monitor *monitor);
static void monitor_leave(Monitor *monitor);
static void monitor_wait(Monitor *monitor);
static void monitor_wake_all(Monitor *monitor);

/* One pointer for each thread. The C library's `free` gets it when the thread ends, also if this code is gone by then. */
static bool system_create_key(uint64_t *key);
static void system_delete_key(uint64_t key);
static void *system_get_local(uint64_t key);
static bool system_set_local(uint64_t key, void *value);
