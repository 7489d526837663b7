/* onnxruntime's session, which here is the library's one model. */

/* As `_checksum` in `ort_api.py`. A change to any one word changes it. */
static uint64_t checksum(const char *data, uint64_t bytes) {
    uint64_t sum = 0;
    uint64_t word;
    uint64_t n = 0;
    for (; n < bytes / 8; n++) {
        __builtin_memcpy(&word, data + 8 * n, 8);
        sum += (word ^ word >> 32) * (2 * n + 1);
    }
    word = 0;
    if (bytes % 8) memcpy(&word, data + 8 * n, bytes % 8);
    return sum + (word ^ word >> 32) * (2 * n + 1);
}

/* A program that names another model must not get this one's answers. */
static OrtStatus *check_source(const char *data, uint64_t bytes) {
    const FerruleCode *code = ferrule_own_code();
    if (bytes == code->source_bytes && checksum(data, bytes) == code->source_checksum) return NULL;
    return refusal(ORT_INVALID_ARGUMENT, "this library holds one compiled model, and the one asked for is another. "
                                         "Compile it with `ferrule compile --ort-api`.");
}

static FerruleStatus open_session(const char *folder, const OrtSessionOptions *asked, FerruleModel **out) {
    FerruleOptions options = {.size = sizeof options, .threads = asked && asked->threads > 0 ? asked->threads : 0};
    return ferrule_open(folder, &options, out);
}

/* `model` is the compiled folder, or the ONNX file. The weights then lie beside that, or beside the library. */
static OrtStatus *CreateSession(const void *env, const PathChar *model, const OrtSessionOptions *options,
                                FerruleModel **out) {
    char path[MAX_PATH_BYTES];
    if (!model || !system_path_as_text(model, path)) return refusal(ORT_NO_SUCHFILE, "the model's path is unusable");
    FerruleStatus status = open_session(path, options, out);
    if (status != FERRULE_NO_SUCH_FILE) return as_ort_status(status);
    Mapping source;
    if (!system_map_file(path, &source)) {
        return refusal(ORT_NO_SUCHFILE, "%q is neither a model nor a folder with %q", path,
                       ferrule_own_code()->weights_file);
    }
    OrtStatus *problem = check_source(source.data, source.bytes);
    system_unmap_file(&source);
    if (problem) return problem;
    cut_to_folder(path);
    return open_session(path, options, out) ? as_ort_status(open_session(NULL, options, out)) : NULL;
}

static OrtStatus *CreateSessionFromArray(const void *env, const void *data, size_t bytes,
                                         const OrtSessionOptions *options, FerruleModel **out) {
    OrtStatus *problem = check_source(data, bytes);
    return problem ? problem : as_ort_status(open_session(NULL, options, out));
}

static void ReleaseSession(FerruleModel *model) { ferrule_close(model); }

GETTER(SessionGetInputCount, FerruleModel, size_t, ferrule_input_count(object))
GETTER(SessionGetOutputCount, FerruleModel, size_t, ferrule_output_count(object))
GETTER(SessionGetOverridableInitializerCount, FerruleModel, size_t, 0)

static OrtStatus *past_the_last(void) { return refusal(ORT_INVALID_ARGUMENT, "the index is past the last one"); }

static OrtStatus *SessionGetInputName(const FerruleModel *model, size_t index, OrtAllocator *allocator, char **out) {
    const FerruleInfo *declared = ferrule_input(model, index);
    return declared ? hand_out_text(declared->name, allocator, out) : past_the_last();
}

static OrtStatus *SessionGetOutputName(const FerruleModel *model, size_t index, OrtAllocator *allocator, char **out) {
    const FerruleInfo *declared = ferrule_output(model, index);
    return declared ? hand_out_text(declared->name, allocator, out) : past_the_last();
}

static OrtStatus *SessionGetInputTypeInfo(const FerruleModel *model, size_t index, OrtTypeInfo **out) {
    const FerruleInfo *declared = ferrule_input(model, index);
    return declared ? hand_out_type(declared, out) : past_the_last();
}

static OrtStatus *SessionGetOutputTypeInfo(const FerruleModel *model, size_t index, OrtTypeInfo **out) {
    const FerruleInfo *declared = ferrule_output(model, index);
    return declared ? hand_out_type(declared, out) : past_the_last();
}

GETTER(SessionGetModelMetadata, FerruleModel, const FerruleCode *, object->code)
GETTER(ModelMetadataGetVersion, FerruleCode, int64_t, object->version)

#define ABOUT(name, field)                                                                                             \
    static OrtStatus *name(const FerruleCode *code, OrtAllocator *allocator, char **out) {                             \
        return hand_out_text(code->about[field], allocator, out);                                                      \
    }

ABOUT(ModelMetadataGetProducerName, ABOUT_PRODUCER)
ABOUT(ModelMetadataGetGraphName, ABOUT_GRAPH)
ABOUT(ModelMetadataGetDomain, ABOUT_DOMAIN)
ABOUT(ModelMetadataGetDescription, ABOUT_DESCRIPTION)
ABOUT(ModelMetadataGetGraphDescription, ABOUT_GRAPH_DESCRIPTION)

static OrtStatus *ModelMetadataLookupCustomMetadataMap(const FerruleCode *code, OrtAllocator *allocator,
                                                       const char *key, char **out) {
    *out = NULL;
    for (size_t n = 0; n < code->metadata_count; n++) {
        if (!strcmp(key, code->metadata[2 * n])) return hand_out_text(code->metadata[2 * n + 1], allocator, out);
    }
    return NULL;
}

static OrtStatus *ModelMetadataGetCustomMetadataMapKeys(const FerruleCode *code, OrtAllocator *allocator, char ***out,
                                                        int64_t *count) {
    char **keys = NULL;
    if (code->metadata_count && !(keys = allocator->allocate(allocator, code->metadata_count * sizeof *keys))) {
        return &memory_is_out;
    }
    for (size_t n = 0; n < code->metadata_count; n++) {
        if (!hand_out_text(code->metadata[2 * n], allocator, &keys[n])) continue;
        while (n) allocator->free(allocator, keys[--n]);
        allocator->free(allocator, keys);
        return &memory_is_out;
    }
    *out = keys;
    *count = (int64_t)code->metadata_count;
    return NULL;
}

static bool is_shaped_alike(const FerruleTensor *a, const FerruleTensor *b) {
    return a->type == b->type && a->rank == b->rank && !memcmp(a->shape, b->shape, (size_t)a->rank * sizeof(int64_t));
}

static void free_result(OrtAllocator *self, void *data) { ferrule_free(data); }

static OrtAllocator of_runs = {.free = free_result};

/* Wrap the results that the run allocated. If that fails, or a caller's own value had another shape, free them all. */
static OrtStatus *hand_out_results(FerruleTensor *results, OrtValue **outputs, size_t count) {
    OrtStatus *status = NULL;
    for (size_t n = 0; n < count; n++) {
        if (!outputs[n]) continue;
        if (!status && !is_shaped_alike(&results[n], &outputs[n]->tensor)) {
            status = refusal(ORT_INVALID_ARGUMENT, "output %q is %s%t, but the value given for it is %s%t",
                             results[n].name, element_types[results[n].type].name, &results[n],
                             element_types[outputs[n]->tensor.type].name, &outputs[n]->tensor);
        }
        if (results[n].data != outputs[n]->tensor.data) ferrule_free(results[n].data);
        results[n].data = NULL;
    }
    for (size_t n = 0; n < count && !status; n++) {
        if (results[n].data) status = hand_out(&(OrtValue){results[n], &of_runs}, sizeof(OrtValue), &outputs[n]);
    }
    for (size_t n = 0; n < count && status; n++) {
        if (!results[n].data) continue;
        ferrule_free(results[n].data);
        free(outputs[n]);
        outputs[n] = NULL;
    }
    return status;
}

static OrtStatus *RunSession(FerruleModel *model, const OrtRunOptions *asked, const char *const *input_names,
                             const OrtValue *const *inputs, size_t input_count, const char *const *output_names,
                             size_t output_count, OrtValue **outputs) {
    FerruleTensor *tensors = calloc(input_count + output_count + 1, sizeof *tensors);
    if (!tensors) return &memory_is_out;
    FerruleTensor *results = tensors + input_count;
    OrtStatus *status = NULL;
    for (size_t n = 0; n < input_count && !status; n++) {
        if (inputs[n]) tensors[n] = inputs[n]->tensor;
        else status = refusal(ORT_INVALID_ARGUMENT, "the value of input number %d is NULL", (int64_t)n);
        tensors[n].name = input_names[n] ? input_names[n] : "";
    }
    for (size_t n = 0; n < output_count; n++) {
        if (outputs[n]) results[n] = outputs[n]->tensor;
        results[n].name = output_names[n] ? output_names[n] : "";
    }
    FerruleRunOptions options = {.size = sizeof options, .stop = asked ? &asked->stop : NULL};
    if (!status) status = as_ort_status(ferrule_run(model, tensors, input_count, results, output_count, &options));
    if (!status) status = hand_out_results(results, outputs, output_count);
    free(tensors);
    return status;
}
