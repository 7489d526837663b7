/* Linux and Android. */

enum { O_NONBLOCK = 0x800, O_CLOEXEC = 0x80000, OPEN_FLAGS = O_NONBLOCK | O_CLOEXEC };
enum { MAP_ANONYMOUS = 0x20, RTLD_NOLOAD = 4, MADV_HUGEPAGE = 14 };
typedef unsigned Key;

#include "posix.c"

typedef struct {
    long uptime;
    unsigned long loads[3];
    unsigned long total_memory;
    unsigned long others[8];
    unsigned unit;
    char padding[8]; /* Only where a long has 32 bits. */
} SystemInfo;

int madvise(const void *address, size_t bytes, int advice);
int sysinfo(SystemInfo *info);
int sched_getaffinity(int process, size_t bytes, uint64_t *mask);
long read(int file, void *target, size_t bytes);

static void prefer_huge_pages(const void *pages, size_t bytes) {
    if (pages) madvise(pages, bytes, MADV_HUGEPAGE);
}

static uint64_t system_memory_bytes(void) {
    SystemInfo info;
    return sysinfo(&info) ? UINT64_MAX : (uint64_t)info.total_memory * info.unit;
}

/* The file's first number, or -1. `second` gets the one after it. */
static int64_t read_numbers(const char *path, int64_t *second) {
    char text[64] = {0};
    int file = open(path, OPEN_FLAGS);
    if (file < 0) return -1;
    long length = read(file, text, sizeof text - 1);
    close(file);
    if (length <= 0 || text[0] < '0' || text[0] > '9') return -1;
    int64_t numbers[2] = {0, 0};
    const char *at = text;
    for (int n = 0; n < 2 && at < text + length; n++, at++) {
        for (; *at >= '0' && *at <= '9'; at++) numbers[n] = numbers[n] * 10 + (*at - '0');
    }
    if (second) *second = numbers[1];
    return numbers[0];
}

enum { MAX_PROCESSORS = 4096 };

/* The lowest processor that shares this one's core. */
static int first_sibling(int processor) {
    static const char head[] = "/sys/devices/system/cpu/cpu";
    static const char tail[] = "/topology/thread_siblings_list";
    char path[sizeof head + sizeof tail + 4];
    char *at = (char *)memcpy(path, head, sizeof head) + sizeof head - 1;
    for (int unit = 1000; unit; unit /= 10) {
        if (processor >= unit || unit == 1) *at++ = (char)('0' + processor / unit % 10);
    }
    memcpy(at, tail, sizeof tail);
    int64_t first = read_numbers(path, NULL);
    return first < 0 || first >= MAX_PROCESSORS ? processor : (int)first;
}

/* In cores, or 0 if the container has no limit. */
static int64_t processor_quota(void) {
    int64_t period = 0;
    int64_t quota = read_numbers("/sys/fs/cgroup/cpu.max", &period);
    if (quota < 0) {
        quota = read_numbers("/sys/fs/cgroup/cpu/cpu.cfs_quota_us", NULL);
        period = read_numbers("/sys/fs/cgroup/cpu/cpu.cfs_period_us", NULL);
    }
    return quota > 0 && period > 0 ? (quota + period - 1) / period : 0;
}

static size_t system_usable_cores(void) {
    uint64_t allowed[MAX_PROCESSORS / 64] = {0};
    bool is_counted[MAX_PROCESSORS] = {0};
    if (sched_getaffinity(0, sizeof allowed, allowed)) return 1;
    int64_t count = 0;
    for (int processor = 0; processor < MAX_PROCESSORS; processor++) {
        if (!(allowed[processor / 64] >> processor % 64 & 1)) continue;
        int core = first_sibling(processor);
        count += !is_counted[core];
        is_counted[core] = true;
    }
    int64_t quota = processor_quota();
    return (size_t)(quota && quota < count ? quota : count);
}

#ifdef __aarch64__
unsigned long getauxval(unsigned long entry);

static bool system_has_dot_product(void) {
    enum { AT_HWCAP = 16, HWCAP_ASIMDDP = 1 << 20 };
    return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
}
#endif
