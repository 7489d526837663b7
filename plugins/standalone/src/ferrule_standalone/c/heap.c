/* `malloc` for WebAssembly, whose memory only grows. Only the thread that runs the model allocates. */

#define WASM_PAGE 65536
#define CHUNK_ALIGNMENT 16

/* Lies just before the data. */
typedef struct Chunk {
    _Alignas(CHUNK_ALIGNMENT) size_t bytes; /* With this header. */
    struct Chunk *next;                     /* Of the free ones, by address. */
} Chunk;

static Chunk *free_chunks;

static Chunk *end_of(Chunk *chunk) { return (Chunk *)((char *)chunk + chunk->bytes); }

static void join_with_next(Chunk *chunk) {
    if (!chunk->next || end_of(chunk) != chunk->next) return;
    chunk->bytes += chunk->next->bytes;
    chunk->next = chunk->next->next;
}

void free(void *data) {
    if (!data) return;
    Chunk *chunk = (Chunk *)data - 1;
    Chunk *previous = NULL;
    Chunk **link = &free_chunks;
    for (; *link && *link < chunk; link = &previous->next) previous = *link;
    chunk->next = *link;
    *link = chunk;
    join_with_next(chunk);
    if (previous) join_with_next(previous);
}

/* Until a chunk of `bytes` is free. The last page stays unused, so that no chunk's end wraps to 0. */
static bool grow_heap(size_t bytes) {
    uint64_t top = (uint64_t)__builtin_wasm_memory_size(0) * WASM_PAGE;
    uint64_t missing = bytes;
    for (Chunk *chunk = free_chunks; chunk; chunk = chunk->next) {
        if ((uintptr_t)end_of(chunk) == top) missing -= chunk->bytes;
    }
    uint64_t pages = (missing + WASM_PAGE - 1) / WASM_PAGE;
    if (top + pages * WASM_PAGE > UINT32_MAX || __builtin_wasm_memory_grow(0, (size_t)pages) == SIZE_MAX) return false;
    Chunk *chunk = (Chunk *)(uintptr_t)top;
    chunk->bytes = (size_t)pages * WASM_PAGE;
    free(chunk + 1);
    return true;
}

/* The best fit, so that small outputs do not split the room that an arena has left. */
static Chunk **find_chunk(size_t bytes) {
    Chunk **best = NULL;
    for (Chunk **link = &free_chunks; *link; link = &(*link)->next) {
        if ((*link)->bytes >= bytes && (!best || (*link)->bytes < (*best)->bytes)) best = link;
    }
    return best;
}

void *malloc(size_t asked) {
    if (asked > SIZE_MAX - WASM_PAGE) return NULL;
    size_t bytes = sizeof(Chunk) + (asked + CHUNK_ALIGNMENT - 1) / CHUNK_ALIGNMENT * CHUNK_ALIGNMENT;
    if (!find_chunk(bytes) && !grow_heap(bytes)) return NULL;
    Chunk **link = find_chunk(bytes);
    Chunk *chunk = *link;
    size_t rest = chunk->bytes - bytes;
    *link = chunk->next;
    if (rest) {
        chunk->bytes = bytes;
        *end_of(chunk) = (Chunk){rest, chunk->next};
        *link = end_of(chunk);
    }
    return chunk + 1;
}

void *calloc(size_t count, size_t bytes) {
    void *data = (uint64_t)count * bytes > SIZE_MAX ? NULL : malloc(count * bytes);
    return data ? __builtin_memset(data, 0, count * bytes) : NULL;
}
