/* Which instruction sets this processor has, and its system has turned on. */

#if defined(__x86_64__)

typedef struct {
    uint32_t eax, ebx, ecx, edx;
} Leaf;

static Leaf cpuid(uint32_t leaf, uint32_t subleaf) {
    Leaf found;
    __asm__("cpuid" : "=a"(found.eax), "=b"(found.ebx), "=c"(found.ecx), "=d"(found.edx) : "a"(leaf), "c"(subleaf));
    return found;
}

static bool has_all(uint32_t bits, uint32_t wanted) { return (bits & wanted) == wanted; }

/* Linux wants to be asked, once for a process. */
static bool may_use_matrix_unit(void) {
#ifdef __linux__
    enum { ARCH_PRCTL = 158, ARCH_REQ_XCOMP_PERM = 0x1023, XFEATURE_XTILEDATA = 18 };
    long result = ARCH_PRCTL;
    __asm__ volatile("syscall" : "+a"(result) : "D"((long)ARCH_REQ_XCOMP_PERM), "S"((long)XFEATURE_XTILEDATA) : "rcx", "r11");
    return result == 0;
#else
    return false;
#endif
}

static uint32_t cpu_features(void) {
    const uint32_t fma = 1 << 12, osxsave = 1 << 27, avx = 1 << 28, f16c = 1 << 29;
    const uint32_t bmi = 1 << 3, avx2 = 1 << 5, bmi2 = 1 << 8;
    const uint32_t avx512f = 1 << 16, avx512dq = 1 << 17, avx512bw = 1 << 30, avx512vl = 1u << 31;
    const uint32_t avx512vnni = 1 << 11, avxvnni = 1 << 4;
    const uint32_t amx_bf16 = 1 << 22, amx_tile = 1 << 24, amx_int8 = 1 << 25;
    const uint32_t ymm_state = 0x06, zmm_state = 0xE6;

    if (cpuid(0, 0).eax < 7 || !has_all(cpuid(1, 0).ecx, fma | osxsave | avx | f16c)) return 0;
    uint32_t state, unused;
    __asm__ volatile("xgetbv" : "=a"(state), "=d"(unused) : "c"(0));
    Leaf extended = cpuid(7, 0);
    if (!has_all(state, ymm_state) || !has_all(extended.ebx, bmi | avx2 | bmi2)) return 0;
    uint32_t features = CPU_AVX2;
    if (extended.eax >= 1 && has_all(cpuid(7, 1).eax, avxvnni)) features |= CPU_AVXVNNI;
    if (has_all(state, zmm_state) && has_all(extended.ebx, avx512f | avx512dq | avx512bw | avx512vl)) {
        features |= CPU_AVX512;
        if (has_all(extended.ecx, avx512vnni)) features |= CPU_AVX512VNNI;
        if (has_all(extended.edx, amx_bf16 | amx_tile | amx_int8) && may_use_matrix_unit()) features |= CPU_AMX;
    }
    return features;
}

#elif defined(__aarch64__)

static uint32_t cpu_features(void) { return system_has_dot_product() ? CPU_DOTPROD : 0; }

#else

static uint32_t cpu_features(void) { return 0; }

#endif
