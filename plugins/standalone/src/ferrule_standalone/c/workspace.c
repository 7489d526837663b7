/* The memory of one run at a time: an arena, a frame for each variant, and the lists of tensors. */

#define HUGE_PAGE ((size_t)2 << 20)

/* The head of an allocation that the arena lies in. */
typedef struct Block {
    struct Block *outgrown; /* One that the current run still has buffers in. */
    size_t bytes;
} Block;

/* An output, during a run. */
typedef struct {
    FerruleTensor *asked; /* NULL if the caller does not want it. */
    void *own;            /* Memory that the run has allocated for it. */
    uint64_t bytes;
} Delivery;

struct Workspace {
    Arena arena;
    Block *block;
    uint64_t outgrown_bytes;
    Frame **frames;
    Tensor *tensors;
    const FerruleTensor **inputs; /* In the model's order. */
    Delivery *outputs;
};

static void free_blocks(Block *block) {
    while (block) {
        Block *next = block->outgrown;
        if (block->bytes >= HUGE_PAGE) system_free_pages(block, block->bytes);
        else free(block);
        block = next;
    }
}

static void empty_arena(Workspace *workspace) {
    free_blocks(workspace->block);
    workspace->block = NULL;
    workspace->arena = (Arena){0};
    workspace->outgrown_bytes = 0;
}

static bool add_block(Workspace *workspace, size_t size) {
    size_t bytes = size + sizeof(Block) + BUFFER_ALIGNMENT;
    if (bytes >= HUGE_PAGE / 2) bytes = (bytes + HUGE_PAGE - 1) / HUGE_PAGE * HUGE_PAGE;
    Block *block = bytes >= HUGE_PAGE ? system_allocate_pages(bytes) : calloc(1, bytes);
    if (!block) return false;
    *block = (Block){workspace->block, bytes};
    workspace->block = block;
    uintptr_t base = ((uintptr_t)(block + 1) + BUFFER_ALIGNMENT - 1) / BUFFER_ALIGNMENT * BUFFER_ALIGNMENT;
    workspace->arena = (Arena){.base = AS_WORD(base), .size = (int64_t)size};
    return true;
}

/* Give the current run a block of `needed` bytes or more. */
static FerruleStatus grow_arena(const FerruleModel *model, Workspace *workspace, uint64_t needed) {
    uint64_t spare;
    if (workspace->arena.used || workspace->outgrown_bytes) {
        workspace->outgrown_bytes += (uint64_t)workspace->arena.used;
        spare = workspace->outgrown_bytes;
    } else {
        spare = workspace->block ? needed / 4 : 0; /* A decoder's sizes rise a little with every token. */
        empty_arena(workspace);
    }
    uint64_t total = needed + workspace->outgrown_bytes;
    if (total + spare >= model->memory_bytes / 2) spare = 0;
    if (total > model->memory_bytes || !add_block(workspace, (size_t)(needed + spare))) {
        return too_large(total, "the run");
    }
    return FERRULE_OK;
}

/* After a run that took several blocks: one block in which such a run fits. */
static void merge_arena(const FerruleModel *model, Workspace *workspace) {
    if (!workspace->outgrown_bytes) return;
    uint64_t total = workspace->outgrown_bytes + (uint64_t)workspace->arena.used;
    empty_arena(workspace);
    if (total < model->memory_bytes / 2) add_block(workspace, (size_t)(total + total / 4));
}

/* Its registers are followed by the addresses of its kernels. NULL if there is no memory. */
static Frame *frame_of(FerruleModel *model, Workspace *workspace, size_t number) {
    if (workspace->frames[number]) return workspace->frames[number];
    const Variant *variant = model->tier->variants[number];
    int64_t *registers = calloc(variant->register_count + variant->kernel_count, sizeof(int64_t));
    if (!registers) return NULL;
    for (size_t n = 0; n < variant->number_count; n++) registers[variant->numbers[2 * n]] = variant->numbers[2 * n + 1];
    for (size_t n = 0; n < variant->weight_count; n++) {
        registers[variant->weights[2 * n]] = AS_WORD(model->weights.data + variant->weights[2 * n + 1]);
    }
    int64_t *kernels = registers + variant->register_count;
    for (size_t n = 0; n < variant->kernel_count; n++) kernels[n] = AS_WORD(variant->kernels[n]);
    Frame *frame = (Frame *)registers;
    frame->instructions = AS_WORD(variant->instructions);
    frame->kernels = AS_WORD(kernels);
    frame->tensors = AS_WORD(workspace->tensors);
    frame->input_count = (int64_t)model->code->input_count;
    frame->arena = AS_WORD(&workspace->arena);
    frame->pool = AS_WORD(model->workers.pool);
    frame->idle_spins = LONG_SPIN;
    return workspace->frames[number] = frame;
}

static void destroy_workspace(FerruleModel *model, Workspace *workspace) {
    if (!workspace) return;
    empty_arena(workspace);
    for (size_t n = 0; workspace->frames && n < model->tier->variant_count; n++) free(workspace->frames[n]);
    free(workspace->frames);
    free(workspace->tensors);
    free(workspace->inputs);
    free(workspace->outputs);
    free(workspace);
}

/* Without a lock, so that a fork cannot leave one held. NULL if there is no memory. */
static Workspace *take_workspace(FerruleModel *model) {
    Workspace *workspace;
    for (size_t n = 0; n < MAX_IDLE_WORKSPACES; n++) {
        if (LOAD(&model->idle[n]) && (workspace = SWAP(&model->idle[n], NULL))) return workspace;
    }
    if (!(workspace = calloc(1, sizeof *workspace))) return NULL;
    const FerruleCode *code = model->code;
    workspace->frames = calloc(model->tier->variant_count, sizeof *workspace->frames);
    workspace->tensors = calloc(code->input_count + code->output_count + 1, sizeof *workspace->tensors);
    workspace->inputs = calloc(code->input_count + 1, sizeof *workspace->inputs);
    workspace->outputs = calloc(code->output_count + 1, sizeof *workspace->outputs);
    if (workspace->frames && workspace->tensors && workspace->inputs && workspace->outputs) return workspace;
    destroy_workspace(model, workspace);
    return NULL;
}

static void return_workspace(FerruleModel *model, Workspace *workspace) {
    merge_arena(model, workspace);
    for (size_t n = 0; n < MAX_IDLE_WORKSPACES; n++) {
        if (SWAP_IF(&model->idle[n], NULL, workspace)) return;
    }
    destroy_workspace(model, workspace);
}
