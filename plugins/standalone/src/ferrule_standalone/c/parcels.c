/* Memory for outputs. Fresh pages cost a fault each, so a large output that the caller frees serves the next run. */

#define PARCEL_ALIGNMENT 64
#define LEAST_RECYCLED_BYTES (1 << 15)

typedef struct Parcel Parcel;

/* It outlives its model for as long as the caller holds one of its parcels. */
typedef struct {
    int64_t users;
    size_t count;
    Parcel *spare[]; /* For each output. */
} Shelf;

/* Lies just before the data. */
struct Parcel {
    void *allocation;
    size_t capacity;
    Shelf *shelf; /* NULL if it is not worth keeping. */
    size_t output;
};

static Shelf *create_shelf(size_t count) {
    Shelf *shelf = calloc(1, sizeof *shelf + count * sizeof *shelf->spare);
    if (!shelf) return NULL;
    shelf->users = 1;
    shelf->count = count;
    return shelf;
}

static void destroy_parcel(Parcel *parcel) {
    if (parcel) free(parcel->allocation);
}

static void clear_shelf(Shelf *shelf) {
    for (size_t n = 0; n < shelf->count; n++) destroy_parcel(SWAP(&shelf->spare[n], NULL));
}

static void leave_shelf(Shelf *shelf) {
    if (ADD(&shelf->users, -1)) return;
    clear_shelf(shelf);
    free(shelf);
}

static Parcel *create_parcel(size_t capacity, Shelf *shelf, size_t output) {
    char *allocation = malloc(sizeof(Parcel) + PARCEL_ALIGNMENT + capacity);
    if (!allocation) return NULL;
    char *data = allocation + sizeof(Parcel);
    Parcel *parcel = (Parcel *)(data + -(uintptr_t)data % PARCEL_ALIGNMENT) - 1;
    *parcel = (Parcel){allocation, capacity, shelf, output};
    return parcel;
}

/* For `ferrule_free`. NULL if there is no memory. */
static void *take_parcel(Shelf *shelf, size_t output, size_t bytes) {
    bool is_recycled = bytes >= LEAST_RECYCLED_BYTES;
    Parcel *parcel = is_recycled ? SWAP(&shelf->spare[output], NULL) : NULL;
    if (!parcel || parcel->capacity < bytes || parcel->capacity / 2 > bytes) {
        size_t room = parcel && parcel->capacity < bytes ? bytes / 8 : 0; /* A decoder's cache grows with every token. */
        destroy_parcel(parcel);
        if (!(parcel = create_parcel(bytes + room, is_recycled ? shelf : NULL, output))) return NULL;
    }
    if (is_recycled) ADD(&shelf->users, 1);
    return parcel + 1;
}

FERRULE_API void ferrule_free(void *data) {
    if (!data) return;
    Parcel *parcel = (Parcel *)data - 1;
    Shelf *shelf = parcel->shelf;
    if (!shelf) return destroy_parcel(parcel);
    destroy_parcel(SWAP(&shelf->spare[parcel->output], parcel));
    leave_shelf(shelf);
}
