/* onnxruntime's IoBinding: a run's arguments, kept from one run to the next. */

typedef struct {
    size_t count;
    const char **names; /* The model's own strings. */
    OrtValue **values;
    bool *is_renewed; /* For an output without a value of the caller's, which each run allocates. */
} Bound;

typedef struct {
    const FerruleCode *code;
    Bound inputs;
    Bound outputs;
} OrtIoBinding;

static bool create_bound(Bound *bound, size_t room) {
    bound->names = calloc(room + 1, sizeof *bound->names);
    bound->values = calloc(room + 1, sizeof *bound->values);
    bound->is_renewed = calloc(room + 1, sizeof *bound->is_renewed);
    return bound->names && bound->values && bound->is_renewed;
}

static void clear_bound(Bound *bound) {
    while (bound->count) ReleaseValue(bound->values[--bound->count]);
}

static void destroy_bound(Bound *bound) {
    clear_bound(bound);
    free(bound->names);
    free(bound->values);
    free(bound->is_renewed);
}

static void ReleaseIoBinding(OrtIoBinding *binding) {
    if (!binding) return;
    destroy_bound(&binding->inputs);
    destroy_bound(&binding->outputs);
    free(binding);
}

static OrtStatus *CreateIoBinding(const FerruleModel *model, OrtIoBinding **out) {
    const FerruleCode *code = model->code;
    OrtIoBinding *binding = calloc(1, sizeof *binding);
    if (!binding || !create_bound(&binding->inputs, code->input_count) ||
        !create_bound(&binding->outputs, code->output_count)) {
        ReleaseIoBinding(binding);
        return &memory_is_out;
    }
    binding->code = code;
    *out = binding;
    return NULL;
}

static OrtStatus *bind_value(Bound *bound, const char *side, const FerruleInfo *declared, size_t count,
                             const char *name, OrtValue *value) {
    size_t position = find_name(declared, count, name ? name : "", 0);
    if (position == NOT_FOUND) return as_ort_status(unknown_name(side, name ? name : "", declared, count));
    size_t n = 0;
    while (n < bound->count && bound->names[n] != declared[position].name) n++;
    share_value(value);
    if (n < bound->count) ReleaseValue(bound->values[n]);
    else bound->count++;
    bound->names[n] = declared[position].name;
    bound->values[n] = value;
    bound->is_renewed[n] = !value;
    return NULL;
}

static OrtStatus *BindInput(OrtIoBinding *binding, const char *name, OrtValue *value) {
    return bind_value(&binding->inputs, "input", binding->code->inputs, binding->code->input_count, name, value);
}

static OrtStatus *BindOutput(OrtIoBinding *binding, const char *name, OrtValue *value) {
    return bind_value(&binding->outputs, "output", binding->code->outputs, binding->code->output_count, name, value);
}

static OrtStatus *BindOutputToDevice(OrtIoBinding *binding, const char *name, const OrtMemoryInfo *memory) {
    OrtStatus *status = require_host(memory);
    return status ? status : BindOutput(binding, name, NULL);
}

static void ClearBoundInputs(OrtIoBinding *binding) { clear_bound(&binding->inputs); }

static void ClearBoundOutputs(OrtIoBinding *binding) { clear_bound(&binding->outputs); }

static OrtStatus *RunWithBinding(FerruleModel *model, const OrtRunOptions *options, OrtIoBinding *binding) {
    const Bound *inputs = &binding->inputs;
    const Bound *outputs = &binding->outputs;
    for (size_t n = 0; n < outputs->count; n++) {
        if (!outputs->is_renewed[n]) continue;
        ReleaseValue(outputs->values[n]);
        outputs->values[n] = NULL;
    }
    return RunSession(model, options, inputs->names, (const OrtValue *const *)inputs->values, inputs->count,
                      outputs->names, outputs->count, outputs->values);
}

/* The names lie one after another, with nothing between them. */
static OrtStatus *GetBoundOutputNames(const OrtIoBinding *binding, OrtAllocator *allocator, char **names,
                                      size_t **lengths, size_t *count) {
    const Bound *outputs = &binding->outputs;
    *names = NULL;
    *lengths = NULL;
    *count = outputs->count;
    if (!outputs->count) return NULL;
    size_t total = 1;
    for (size_t n = 0; n < outputs->count; n++) total += strlen(outputs->names[n]);
    if (!(*names = allocator->allocate(allocator, total))) return &memory_is_out;
    if (!(*lengths = allocator->allocate(allocator, outputs->count * sizeof **lengths))) {
        allocator->free(allocator, *names);
        return &memory_is_out;
    }
    for (size_t n = 0, start = 0; n < outputs->count; start += (*lengths)[n++]) {
        (*lengths)[n] = strlen(outputs->names[n]);
        memcpy(*names + start, outputs->names[n], (*lengths)[n]);
    }
    return NULL;
}

static OrtStatus *GetBoundOutputValues(const OrtIoBinding *binding, OrtAllocator *allocator, OrtValue ***values,
                                       size_t *count) {
    const Bound *outputs = &binding->outputs;
    for (size_t n = 0; n < outputs->count; n++) {
        if (outputs->values[n]) continue;
        return refusal(ORT_FAIL, "output %q has no value, since the binding has not run", outputs->names[n]);
    }
    *values = NULL;
    *count = outputs->count;
    if (*count && !(*values = allocator->allocate(allocator, *count * sizeof **values))) return &memory_is_out;
    for (size_t n = 0; n < outputs->count; n++) (*values)[n] = share_value(outputs->values[n]);
    return NULL;
}
