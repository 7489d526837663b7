/* Opening, describing and closing a model. */

#define MAX_IDLE_WORKSPACES 256

/* The first version's structs. A later caller's are longer. */
#define FIRST_OPTIONS_BYTES (offsetof(FerruleOptions, code) + sizeof(void *))
#define FIRST_RUN_OPTIONS_BYTES (offsetof(FerruleRunOptions, error_size) + sizeof(size_t))

typedef struct Workspace Workspace;

struct FerruleModel {
    const FerruleCode *code;
    const Tier *tier;
    Mapping weights;
    uint64_t memory_bytes;
    uint64_t seed;
    Workers workers;
    Shelf *shelf;
    Workspace *idle[MAX_IDLE_WORKSPACES]; /* There are as many as there were runs at once. */
};

static void destroy_workspace(FerruleModel *model, Workspace *workspace);

static FerruleStatus choose_tier(FerruleModel *model, const char *asked) {
    const FerruleCode *code = model->code;
    uint32_t features = cpu_features();
    bool is_known = false;
    for (const Tier *tier = code->tiers; tier < code->tiers + code->tier_count; tier++) {
        if (asked && strcmp(asked, tier->name)) continue;
        is_known = true;
        if (tier->needs & ~features) continue;
        model->tier = tier;
        return FERRULE_OK;
    }
    if (asked && is_known) return fail(FERRULE_UNSUPPORTED_CPU, "this processor lacks the instruction set %q", asked);
    Text text = {0};
    if (asked) put(&text, "the library has no code for the instruction set %q, but for ", asked);
    if (!asked) put(&text, "this processor has none of the instruction sets that the model was compiled for: ");
    size_t count = 0;
    for (size_t n = 0; n < code->tier_count; n++) list_name(&text, &count, code->tiers[n].name);
    return report(asked ? FERRULE_INVALID_ARGUMENT : FERRULE_UNSUPPORTED_CPU, &text);
}

static bool is_separator(char c) { return c == '/' || (c == '\\' && sizeof(PathChar) > 1); }

static void cut_to_folder(char *path) {
    size_t length = strlen(path);
    while (length && !is_separator(path[length - 1])) length--;
    path[length] = 0;
}

/* A `folder` of NULL is the library's own. */
static bool weights_path(const FerruleCode *code, const char *folder, char path[MAX_PATH_BYTES]) {
    if (!folder) {
        if (!system_own_path(path)) return false;
        cut_to_folder(path);
        folder = path;
    }
    size_t length = strlen(folder);
    size_t name_bytes = strlen(code->weights_file) + 1;
    if (length + 1 + name_bytes > MAX_PATH_BYTES) return false;
    memmove(path, folder, length);
    if (length && !is_separator(path[length - 1])) path[length++] = '/';
    memcpy(path + length, code->weights_file, name_bytes);
    return true;
}

static FerruleStatus map_weights(FerruleModel *model, const char *folder) {
    const FerruleCode *code = model->code;
    char path[MAX_PATH_BYTES];
    if (!weights_path(code, folder, path)) {
        return fail(FERRULE_NO_SUCH_FILE, "the path to the weights %q is unknown or too long", code->weights_file);
    }
    if (!system_map_file(path, &model->weights)) {
        return fail(FERRULE_NO_SUCH_FILE, "cannot read the weights %q. Name the folder that holds them.", path);
    }
    const WeightsHeader *header = (const WeightsHeader *)model->weights.data;
    uint64_t bytes = model->weights.bytes;
    if (bytes >= sizeof *header && memcmp(header->magic, WEIGHTS_MAGIC, sizeof header->magic)) {
        return fail(FERRULE_BAD_WEIGHTS, "%q is not a file of weights that `ferrule compile` wrote", path);
    }
    if (bytes >= sizeof *header && memcmp(header->id, code->weights_id, sizeof header->id)) {
        return fail(FERRULE_BAD_WEIGHTS,
                    "the weights %q belong to another library. Use those that were compiled with this one.", path);
    }
    if (bytes != code->weights_bytes) {
        return fail(FERRULE_BAD_WEIGHTS, "the weights %q have %d bytes, but should have %d. Copy them again.", path,
                    (int64_t)bytes, (int64_t)code->weights_bytes);
    }
    return FERRULE_OK;
}

FERRULE_API int32_t ferrule_api_version(void) { return FERRULE_API_VERSION; }

FERRULE_API FerruleStatus ferrule_open(const char *folder, const FerruleOptions *options, FerruleModel **opened) {
    static const FerruleOptions defaults = {.size = sizeof defaults};
    if (!opened) return fail(FERRULE_INVALID_ARGUMENT, "ferrule_open was given no place for the model");
    *opened = NULL;
    if (!options) options = &defaults;
    if (options->size < FIRST_OPTIONS_BYTES) {
        return fail(FERRULE_INVALID_ARGUMENT, "set the options' `size` to sizeof(FerruleOptions)");
    }
    const FerruleCode *code = options->code ? options->code : ferrule_own_code();
    if (code->format != FERRULE_FORMAT) {
        return fail(FERRULE_INVALID_ARGUMENT, "the models that this program links come from different releases of "
                                              "Ferrule. Compile them with one, or load each library at run time.");
    }
    FerruleModel *model = calloc(1, sizeof *model);
    if (!model) return no_memory();
    model->code = code;
    model->memory_bytes = system_memory_bytes();
    if (model->memory_bytes > SIZE_MAX / 2) model->memory_bytes = SIZE_MAX / 2;
    model->seed = system_entropy() ^ (uintptr_t)model;
    FerruleStatus status = choose_tier(model, options->cpu && *options->cpu ? options->cpu : NULL);
    if (!status) status = map_weights(model, folder);
    if (!status && !create_workers(&model->workers, code, options->threads)) status = no_memory();
    if (!status && !(model->shelf = create_shelf(code->output_count))) status = no_memory();
    if (status) ferrule_close(model);
    if (!status) *opened = model;
    return status;
}

FERRULE_API void ferrule_close(FerruleModel *model) {
    if (!model) return;
    destroy_workers(&model->workers);
    for (size_t n = 0; n < MAX_IDLE_WORKSPACES; n++) destroy_workspace(model, model->idle[n]);
    if (model->shelf) {
        clear_shelf(model->shelf);
        leave_shelf(model->shelf);
    }
    system_unmap_file(&model->weights);
    free(model);
}

FERRULE_API size_t ferrule_input_count(const FerruleModel *model) { return model ? model->code->input_count : 0; }

FERRULE_API size_t ferrule_output_count(const FerruleModel *model) { return model ? model->code->output_count : 0; }

FERRULE_API const FerruleInfo *ferrule_input(const FerruleModel *model, size_t index) {
    return index < ferrule_input_count(model) ? &model->code->inputs[index] : NULL;
}

FERRULE_API const FerruleInfo *ferrule_output(const FerruleModel *model, size_t index) {
    return index < ferrule_output_count(model) ? &model->code->outputs[index] : NULL;
}

FERRULE_API const char *ferrule_cpu(const FerruleModel *model) { return model ? model->tier->name : ""; }
