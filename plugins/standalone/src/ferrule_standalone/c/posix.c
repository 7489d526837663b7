/* What Linux, Android and Apple's systems share. The including file defines OPEN_FLAGS, MAP_ANONYMOUS,
 * RTLD_NOLOAD and Key. */

enum { PROT_READ = 1, PROT_WRITE = 2, MAP_PRIVATE = 2, SEEK_END = 2, CLOCK_REALTIME = 0, RTLD_LAZY = 1 };
#define MAP_FAILED ((void *)-1)

typedef struct {
    const char *file;
    void *base;
    const char *symbol;
    void *address;
} LibraryInfo;

int open(const char *path, int flags, ...);
int close(int file);
long lseek(int file, long offset, int whence);
void *mmap(void *address, size_t bytes, int protection, int flags, int file, long offset);
int munmap(void *address, size_t bytes);
int dladdr(const void *address, LibraryInfo *info);
void *dlopen(const char *path, int flags);
int dlclose(void *library);
int getpid(void);
int sched_yield(void);
int clock_gettime(int clock, long time[2]);
int pthread_create(void **thread, const void *attributes, void *(*body)(void *), void *argument);
int pthread_join(void *thread, void **result);
int pthread_mutex_init(void *lock, const void *attributes);
int pthread_mutex_destroy(void *lock);
int pthread_mutex_lock(void *lock);
int pthread_mutex_unlock(void *lock);
int pthread_cond_init(void *condition, const void *attributes);
int pthread_cond_destroy(void *condition);
int pthread_cond_wait(void *condition, void *lock);
int pthread_cond_broadcast(void *condition);
int pthread_key_create(Key *key, void (*destroy)(void *));
int pthread_key_delete(Key key);
void *pthread_getspecific(Key key);
int pthread_setspecific(Key key, const void *value);

typedef char PathChar;

static void prefer_huge_pages(const void *pages, size_t bytes);

static bool system_map_file(const char *path, Mapping *mapping) {
    int file = open(path, OPEN_FLAGS);
    if (file < 0) return false;
    long bytes = lseek(file, 0, SEEK_END);
    void *data = bytes == 0 ? NULL : mmap(NULL, (size_t)bytes, PROT_READ, MAP_PRIVATE, file, 0);
    close(file);
    if (data == MAP_FAILED) return false;
    prefer_huge_pages(data, (size_t)bytes);
    *mapping = (Mapping){data, (uint64_t)bytes};
    return true;
}

static void system_unmap_file(Mapping *mapping) {
    if (mapping->data) munmap((void *)mapping->data, mapping->bytes);
}

static bool system_path_as_text(const PathChar *path, char text[MAX_PATH_BYTES]) {
    size_t bytes = strlen(path) + 1;
    if (bytes > MAX_PATH_BYTES) return false;
    memcpy(text, path, bytes);
    return true;
}

static bool system_own_path(char path[MAX_PATH_BYTES]) {
    LibraryInfo info;
    return dladdr((const void *)system_own_path, &info) && info.file && system_path_as_text(info.file, path);
}

static void *system_hold_library(void) {
    char path[MAX_PATH_BYTES];
    return system_own_path(path) ? dlopen(path, RTLD_LAZY | RTLD_NOLOAD) : NULL;
}

static void system_drop_library(void *library) {
    if (library) dlclose(library);
}

static void *system_allocate_pages(size_t bytes) {
    void *pages = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED) return NULL;
    prefer_huge_pages(pages, bytes);
    return pages;
}

static void system_free_pages(void *pages, size_t bytes) { munmap(pages, bytes); }

static int64_t system_process_id(void) { return getpid(); }

static uint64_t system_entropy(void) {
    long now[2] = {0};
    clock_gettime(CLOCK_REALTIME, now);
    return ((uint64_t)now[0] * 1000000000 + (uint64_t)now[1]) ^ (uint64_t)getpid() << 40;
}

static int64_t system_yield(void) { return sched_yield(); }

static void *enter_thread(void *data) {
    Thread *thread = data;
    thread->body(thread->argument);
    return NULL;
}

static bool system_start_thread(Thread *thread) { return !pthread_create(&thread->handle, NULL, enter_thread, thread); }

static void system_join_thread(Thread *thread) { pthread_join(thread->handle, NULL); }

static void monitor_create(Monitor *monitor) {
    pthread_mutex_init(monitor->lock, NULL);
    pthread_cond_init(monitor->condition, NULL);
}

static void monitor_destroy(Monitor *monitor) {
    pthread_cond_destroy(monitor->condition);
    pthread_mutex_destroy(monitor->lock);
}

static void monitor_enter(Monitor *monitor) { pthread_mutex_lock(monitor->lock); }

static void monitor_leave(Monitor *monitor) { pthread_mutex_unlock(monitor->lock); }

static void monitor_wait(Monitor *monitor) { pthread_cond_wait(monitor->condition, monitor->lock); }

static void monitor_wake_all(Monitor *monitor) { pthread_cond_broadcast(monitor->condition); }

static bool system_create_key(uint64_t *key) {
    Key made;
    if (pthread_key_create(&made, free)) return false;
    *key = made;
    return true;
}

static void system_delete_key(uint64_t key) { pthread_key_delete((Key)key); }

static void *system_get_local(uint64_t key) { return pthread_getspecific((Key)key); }

static bool system_set_local(uint64_t key, void *value) { return !pthread_setspecific((Key)key, value); }
