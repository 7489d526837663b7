/* Checks a run's inputs and the outputs that it asks for, in the words of `ferrule/session/feeds.py`. */

#define MOST_ELEMENTS ((int64_t)1 << 56)
#define NOT_FOUND SIZE_MAX

typedef struct {
    const char *name;
    const char *numpy_name;
    uint8_t bytes;
} ElementType;

static const ElementType element_types[] = {ELEMENT_TYPES};

/* NULL if a tensor cannot have it. */
static const ElementType *element_type(int32_t code) {
    bool is_listed = code > 0 && (size_t)code < sizeof element_types / sizeof *element_types;
    return is_listed && element_types[code].bytes ? &element_types[code] : NULL;
}

/* False if a size is negative, or those that are not 0 multiply to more than any machine holds. */
static bool count_bytes(const int64_t *shape, int64_t rank, int32_t type, uint64_t *bytes) {
    int64_t count = 1;
    bool is_empty = false;
    for (int64_t axis = 0; axis < rank; axis++) {
        is_empty |= shape[axis] == 0;
        if (shape[axis] < 0 || (shape[axis] && __builtin_mul_overflow(count, shape[axis], &count))) return false;
    }
    *bytes = is_empty ? 0 : (uint64_t)count * element_types[type].bytes;
    return count <= MOST_ELEMENTS;
}

/* Callers usually keep the model's order, so `position` is tried first. */
static size_t find_name(const FerruleInfo *declared, size_t count, const char *name, size_t position) {
    if (position < count && (!name || !strcmp(name, declared[position].name))) return position;
    for (size_t n = 0; name && n < count; n++) {
        if (!strcmp(name, declared[n].name)) return n;
    }
    return NOT_FOUND;
}

static FerruleStatus unknown_name(const char *side, const char *name, const FerruleInfo *declared, size_t count) {
    Text text = {0};
    if (name) {
        put(&text, "the model has no %s named %q.", side, name);
        suggest(&text, name, declared, count);
    } else {
        put(&text, "an %s without a name lies past the model's last.", side);
    }
    put(&text, " Its %ss are ", side);
    list_declared(&text, declared, count);
    put_char(&text, '.');
    return report(FERRULE_INVALID_ARGUMENT, &text);
}

static FerruleStatus missing_inputs(const FerruleCode *code, const Workspace *workspace, const FerruleTensor *given,
                                    size_t given_count) {
    Text text = {0};
    size_t count = 0;
    put(&text, "the feed lacks ");
    for (size_t n = 0; n < code->input_count; n++) {
        if (!workspace->inputs[n]) list_name(&text, &count, code->inputs[n].name);
    }
    end_list(&text, count);
    put(&text, ". It has ");
    count = 0;
    for (size_t n = 0; n < given_count; n++) list_name(&text, &count, given[n].name ? given[n].name : code->inputs[n].name);
    end_list(&text, count);
    put_char(&text, '.');
    return report(FERRULE_INVALID_ARGUMENT, &text);
}

static FerruleStatus check_tensor(const FerruleInfo *declared, const FerruleTensor *input) {
    const char *name = declared->name;
    const ElementType *type = element_type(input->type);
    if (!type) {
        return fail(FERRULE_INVALID_ARGUMENT, "input %q has the type %d, which is not ONNX's code for a kind of number",
                    name, (int64_t)input->type);
    }
    if (declared->type && input->type != declared->type) {
        return fail(FERRULE_INVALID_ARGUMENT, "input %q is %s, but the model expects tensor(%s).", name,
                    type->numpy_name, element_types[declared->type].name);
    }
    if (input->rank < 0 || input->rank > FERRULE_MAX_RANK) {
        return fail(FERRULE_INVALID_ARGUMENT, "input %q has rank %d; the limit is %d", name, (int64_t)input->rank,
                    (int64_t)FERRULE_MAX_RANK);
    }
    uint64_t bytes;
    if (!count_bytes(input->shape, input->rank, input->type, &bytes)) {
        return fail(FERRULE_INVALID_ARGUMENT, "input %q has the shape %t, which no tensor can have", name, input);
    }
    uint64_t present = input->data ? input->bytes : 0;
    if (bytes > present) {
        return fail(FERRULE_INVALID_ARGUMENT, "input %q has the shape %t, which takes %d bytes, but its data has %d",
                    name, input, (int64_t)bytes, (int64_t)present);
    }
    return FERRULE_OK;
}

static void put_shape_problem(Text *text, const FerruleInfo *declared, const FerruleTensor *input) {
    put(text, "input %q has the shape %t, but the model expects [", declared->name, input);
    for (int axis = 0; axis < declared->rank; axis++) {
        if (axis) put_text(text, ", ");
        if (declared->shape[axis] >= 0) put_integer(text, declared->shape[axis]);
        else put_printable(text, *declared->axes[axis] ? declared->axes[axis] : "?");
    }
    put_text(text, "]: ");
}

static FerruleStatus check_shape(const FerruleInfo *declared, const FerruleTensor *input) {
    if (declared->rank <= 0) return FERRULE_OK; /* Exporters also write a scalar's shape where they know no rank. */
    int axis = 0;
    if (input->rank == declared->rank) {
        while (axis < input->rank && (declared->shape[axis] < 0 || declared->shape[axis] == input->shape[axis])) axis++;
        if (axis == input->rank) return FERRULE_OK;
    }
    Text text = {0};
    put_shape_problem(&text, declared, input);
    if (input->rank == declared->rank) {
        put(&text, "axis %d must have the size %d, not %d.", (int64_t)axis, declared->shape[axis], input->shape[axis]);
    } else {
        put(&text, "rank %d, not %d.", (int64_t)declared->rank, (int64_t)input->rank);
        if (input->rank + 1 == declared->rank) put_text(&text, " Is the batch axis missing?");
    }
    return report(FERRULE_INVALID_ARGUMENT, &text);
}

static FerruleStatus take_inputs(const FerruleCode *code, Workspace *workspace, const FerruleTensor *given,
                                 size_t count) {
    for (size_t n = 0; n < code->input_count; n++) workspace->inputs[n] = NULL;
    for (size_t n = 0; n < count; n++) {
        size_t position = find_name(code->inputs, code->input_count, given[n].name, n);
        if (position == NOT_FOUND) return unknown_name("input", given[n].name, code->inputs, code->input_count);
        if (workspace->inputs[position]) {
            return fail(FERRULE_INVALID_ARGUMENT, "the feed has %q twice", code->inputs[position].name);
        }
        workspace->inputs[position] = &given[n];
    }
    if (count < code->input_count) return missing_inputs(code, workspace, given, count);
    FerruleStatus status = FERRULE_OK;
    for (size_t n = 0; n < count && !status; n++) status = check_tensor(&code->inputs[n], workspace->inputs[n]);
    for (size_t n = 0; n < count && !status; n++) status = check_shape(&code->inputs[n], workspace->inputs[n]);
    for (size_t n = 0; n < count && !status; n++) {
        const FerruleTensor *input = workspace->inputs[n];
        workspace->tensors[n] = (Tensor){AS_WORD(input->data), AS_WORD(input->shape), input->rank, input->type};
    }
    return status;
}

static FerruleStatus take_outputs(const FerruleCode *code, Workspace *workspace, FerruleTensor *asked, size_t count) {
    for (size_t n = 0; n < code->output_count; n++) workspace->outputs[n] = (Delivery){0};
    for (size_t n = 0; n < count; n++) {
        size_t position = find_name(code->outputs, code->output_count, asked[n].name, n);
        if (position == NOT_FOUND) return unknown_name("output", asked[n].name, code->outputs, code->output_count);
        if (workspace->outputs[position].asked) {
            return fail(FERRULE_INVALID_ARGUMENT, "the output %q is asked for twice", code->outputs[position].name);
        }
        workspace->outputs[position].asked = &asked[n];
    }
    return FERRULE_OK;
}

/* Name two axes that the model calls alike, but whose sizes differ. False if there are none. */
static bool put_unequal_axes(Text *text, const FerruleCode *code, const Workspace *workspace) {
    for (size_t n = 0; n < code->input_count; n++) {
        const FerruleInfo *declared = &code->inputs[n];
        for (int axis = 0; axis < declared->rank; axis++) {
            const char *name = declared->axes[axis];
            for (size_t m = 0; m <= n && *name && *name != '?'; m++) {
                for (int other = 0; other < code->inputs[m].rank; other++) {
                    int64_t size = workspace->inputs[m]->shape[other];
                    if (strcmp(name, code->inputs[m].axes[other]) || size == workspace->inputs[n]->shape[axis]) continue;
                    put_shape_problem(text, declared, workspace->inputs[n]);
                    put(text, "%s is %d in input %q.", name, size, code->inputs[m].name);
                    return true;
                }
            }
        }
    }
    return false;
}

static FerruleStatus no_variant(const FerruleCode *code, const Workspace *workspace) {
    Text text = {0};
    if (!put_unequal_axes(&text, code, workspace)) {
        put_text(&text, "the library has no code for these inputs:");
        for (size_t n = 0; n < code->input_count && n < MOST_LISTED; n++) {
            put(&text, n ? ", %q %t" : " %q %t", code->inputs[n].name, workspace->inputs[n]);
        }
        put_char(&text, '.');
    }
    put_text(&text, " If the model can run on them, give them to `ferrule compile` as an --example.");
    return report(FERRULE_NOT_COMPILED, &text);
}
