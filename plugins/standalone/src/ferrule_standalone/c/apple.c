/* macOS and iOS. */

enum { O_NONBLOCK = 4, O_CLOEXEC = 0x1000000, OPEN_FLAGS = O_NONBLOCK | O_CLOEXEC };
enum { MAP_ANONYMOUS = 0x1000, RTLD_NOLOAD = 0x10 };
typedef unsigned long Key;

#include "posix.c"

int sysctlbyname(const char *name, void *value, size_t *bytes, void *new_value, size_t new_bytes);

/* 0 if the system has no such setting. */
static uint64_t setting(const char *name) {
    uint64_t value = 0;
    size_t bytes = sizeof value;
    return sysctlbyname(name, &value, &bytes, NULL, 0) ? 0 : value;
}

static void prefer_huge_pages(const void *pages, size_t bytes) {}

static uint64_t system_memory_bytes(void) {
    uint64_t bytes = setting("hw.memsize");
    return bytes ? bytes : UINT64_MAX;
}

/* Only the fast ones, since a launch waits for its slowest task. */
static size_t system_usable_cores(void) {
    uint64_t fast = setting("hw.perflevel0.physicalcpu");
    return fast ? fast : setting("hw.physicalcpu");
}

static bool system_has_dot_product(void) { return setting("hw.optional.arm.FEAT_DotProd"); }
