/* What other systems have in their C library or their processor. */

void *memcpy(void *target, const void *source, size_t bytes) { return __builtin_memcpy(target, source, bytes); }

void *memmove(void *target, const void *source, size_t bytes) { return __builtin_memmove(target, source, bytes); }

int memcmp(const void *a, const void *b, size_t bytes) {
    for (const uint8_t *x = a, *y = b; bytes--; x++, y++) {
        if (*x != *y) return *x - *y;
    }
    return 0;
}

size_t strlen(const char *text) {
    size_t length = 0;
    while (text[length]) length++;
    return length;
}

int strcmp(const char *a, const char *b) { return memcmp(a, b, strlen(a) + 1); }

/* LLVM calls this to see whether a product of 64-bit numbers overflows. */
unsigned __int128 __multi3(unsigned __int128 a, unsigned __int128 b) {
    uint64_t x = (uint64_t)a, y = (uint64_t)b;
    uint64_t x_low = (uint32_t)x, x_high = x >> 32, y_low = (uint32_t)y, y_high = y >> 32;
    volatile uint64_t first = x_high * y_low + (x_low * y_low >> 32); /* Or LLVM sees the product, and calls this. */
    uint64_t second = x_low * y_high + (uint32_t)first;
    uint64_t high = x_high * y_high + (first >> 32) + (second >> 32) + (uint64_t)(a >> 64) * y + x * (uint64_t)(b >> 64);
    return (unsigned __int128)high << 64 | x * y;
}

typedef union {
    uint32_t bits;
    float value;
} FloatBits;

float __extendhfsf2(uint32_t half) {
    FloatBits x = {(half & 0x7FFF) << 13};
    if ((half & 0x7C00) == 0x7C00) x.bits |= 0x7F800000;
    else x.value *= 0x1p112f; /* The difference of the exponents' biases. */
    x.bits |= (half & 0x8000) << 16;
    return x.value;
}

uint32_t __truncsfhf2(float value) {
    FloatBits x = {.value = value};
    uint32_t sign = x.bits >> 16 & 0x8000;
    x.bits &= 0x7FFFFFFF;
    if (!(x.value < 0x1p16f)) return sign | (x.value == x.value ? 0x7C00 : 0x7E00);
    if (x.value < 0x1p-14f) return sign | (uint32_t)__builtin_rintf(x.value * 0x1p24f);
    return sign | (x.bits - (112u << 23) + 0xFFF + (x.bits >> 13 & 1)) >> 13; /* To the nearest, or the even one. */
}
