/* Words the error of a failed guard or kernel, from the text that was compiled in and the run's values. */

static int64_t floor_quotient(int64_t a, int64_t b) {
    if (b == 0) return 0;
    if (b == -1) return (int64_t)-(uint64_t)a;
    return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

static int64_t evaluate(const int64_t **words, const int64_t *registers) {
    int64_t operation = *(*words)++;
    if (operation == EXPRESSION_NUMBER) return *(*words)++;
    if (operation == EXPRESSION_REGISTER) return registers[*(*words)++];
    int64_t a = evaluate(words, registers);
    int64_t b = evaluate(words, registers);
    switch (operation) {
    case EXPRESSION_ADD: return (int64_t)((uint64_t)a + (uint64_t)b);
    case EXPRESSION_MULTIPLY: return (int64_t)((uint64_t)a * (uint64_t)b);
    case EXPRESSION_FLOORDIV: return floor_quotient(a, b);
    case EXPRESSION_MIN: return a < b ? a : b;
    default: return a > b ? a : b;
    }
}

/* Where an input of integers first holds `found`. Every target is little-endian. */
static void put_position(Text *text, const FerruleTensor *input, int64_t found) {
    size_t width = element_types[input->type].bytes;
    uint64_t bytes = 0;
    count_bytes(input->shape, input->rank, input->type, &bytes);
    for (uint64_t at = 0; at < bytes && input->rank && width <= sizeof found; at += width) {
        if (memcmp((const char *)input->data + at, &found, width)) continue;
        int64_t position[FERRULE_MAX_RANK];
        int64_t rest = (int64_t)(at / width);
        for (int axis = input->rank - 1; axis >= 0; rest /= input->shape[axis--]) {
            position[axis] = rest % input->shape[axis];
        }
        put_text(text, " at ");
        return put_shape(text, position, input->rank);
    }
}

static void put_finding(Text *text, char mark, const Frame *frame) {
    union {
        int64_t word;
        double whole;
        float halves[2];
    } found = {frame->found}, limit = {frame->limit};
    switch (mark) {
    case MARK_FOUND: return put_integer(text, found.word);
    case MARK_LIMIT: return put_integer(text, limit.word);
    case MARK_LENGTH:
        return found.whole < 0x1p63 ? put_integer(text, (int64_t)found.whole) : put_float(text, found.whole, 15, "");
    case MARK_DISTANCE: return put_float(text, found.whole, 15, ".0");
    case MARK_STEP: return put_float(text, limit.whole, 15, ".0");
    case MARK_START: return put_float(text, found.halves[0], 6, "");
    case MARK_SPAN: return put_float(text, found.halves[1], 6, "");
    }
}

/* NULL where the instruction only asks for another variant. */
static const Cause *find_cause(const Variant *variant, const Frame *frame) {
    for (size_t n = 0; n < variant->cause_count; n++) {
        const Cause *cause = &variant->causes[n];
        if (cause->position == frame->position && cause->check == frame->failed_check) return cause;
    }
    return NULL;
}

static FerruleStatus report_cause(const Cause *cause, const Frame *frame, const Workspace *workspace) {
    Text text = {0};
    const int64_t *sizes = cause->sizes;
    for (const char *at = cause->text; *at; at++) {
        if (*at != MARK) put_char(&text, *at);
        else if (*++at == MARK_SIZE) put_integer(&text, evaluate(&sizes, (const int64_t *)frame));
        else if (*at != MARK_WHERE) put_finding(&text, *at, frame);
        else if (cause->input >= 0) put_position(&text, workspace->inputs[cause->input], frame->found);
    }
    return report(cause->status, &text);
}
