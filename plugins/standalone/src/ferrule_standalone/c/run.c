/* A run: choose the variant, find memory for the outputs, drive the native code, and hand the results over. */

typedef struct {
    FerruleModel *model;
    Workspace *workspace;
    const Variant *variant;
    Frame *frame;
} Run;

static bool fits_pins(const Variant *variant, const Workspace *workspace) {
    for (size_t n = 0; n < variant->pin_count; n++) {
        const Pin *pin = &variant->pins[n];
        const FerruleTensor *input = workspace->inputs[pin->input];
        if (!pin->bytes) continue;
        if (!input->data || input->bytes < (size_t)pin->bytes) return false;
        if (memcmp(input->data, pin->content, (size_t)pin->bytes)) return false;
    }
    return true;
}

/* Run prologues until one takes the inputs. It leaves the shapes of the given outputs in their tensors. */
static FerruleStatus choose_variant(Run *run) {
    const Tier *tier = run->model->tier;
    for (size_t n = 0; n < tier->variant_count; n++) {
        run->variant = tier->variants[n];
        if (!fits_pins(run->variant, run->workspace)) continue;
        if (!(run->frame = frame_of(run->model, run->workspace, n))) return no_memory();
        run->frame->position = 0;
        run->frame->only_prologue = 1;
        run->frame->stop = 0;
        if (run->model->code->run(run->frame) == RUN_DONE) return FERRULE_OK;
        const Cause *cause = find_cause(run->variant, run->frame);
        if (cause) return report_cause(cause, run->frame, run->workspace);
    }
    return no_variant(run->model->code, run->workspace);
}

static Tensor *result_tensor(const Run *run, size_t output) {
    return &run->workspace->tensors[run->variant->results[output].tensor];
}

/* Tell the caller the types and shapes of the outputs that are given, or of those that are not. */
static FerruleStatus describe_outputs(const Run *run, bool are_given) {
    for (size_t n = 0; n < run->model->code->output_count; n++) {
        const Result *result = &run->variant->results[n];
        Delivery *output = &run->workspace->outputs[n];
        if (result->is_given != are_given) continue;
        const Tensor *tensor = result_tensor(run, n);
        if (!count_bytes(AS_POINTER(tensor->shape), tensor->rank, result->type, &output->bytes)) {
            return fail(FERRULE_OUT_OF_MEMORY, "output %q needs more memory than any machine has",
                        run->model->code->outputs[n].name);
        }
        if (output->bytes > run->model->memory_bytes) return too_large(output->bytes, "the result");
        if (!output->asked) continue;
        output->asked->type = result->type;
        output->asked->rank = (int32_t)tensor->rank;
        memcpy(output->asked->shape, AS_POINTER(tensor->shape), (size_t)tensor->rank * sizeof(int64_t));
    }
    return FERRULE_OK;
}

static bool overlap(const void *a, uint64_t a_bytes, const void *b, uint64_t b_bytes) {
    return a && b && a_bytes && b_bytes && (uintptr_t)a < (uintptr_t)b + b_bytes && (uintptr_t)b < (uintptr_t)a + a_bytes;
}

/* Whether kernels may write an output straight into the caller's memory. */
static bool is_safe_target(const Run *run, size_t position) {
    const FerruleCode *code = run->model->code;
    const Delivery *output = &run->workspace->outputs[position];
    const void *target = output->asked->data;
    for (size_t n = 0; n < code->input_count; n++) {
        const FerruleTensor *input = run->workspace->inputs[n];
        if (!overlap(target, output->bytes, input->data, input->bytes)) continue;
        uint64_t bytes = 0;
        count_bytes(input->shape, input->rank, input->type, &bytes);
        bool is_same_memory = input->data == target && bytes == output->bytes;
        if (!is_same_memory || run->variant->results[position].in_place != (int32_t)n) return false;
    }
    for (size_t n = 0; n < code->output_count; n++) {
        const Delivery *other = &run->workspace->outputs[n];
        if (n != position && other->asked && overlap(target, output->bytes, other->asked->data, other->bytes)) {
            return false;
        }
    }
    return true;
}

/* A given output needs memory before the run, and any other only if the caller brings none for its copy. */
static FerruleStatus find_memory(const Run *run, bool are_given) {
    const FerruleCode *code = run->model->code;
    uint64_t total = 0;
    for (size_t n = 0; n < code->output_count; n++) {
        Delivery *output = &run->workspace->outputs[n];
        if (run->variant->results[n].is_given != are_given || !(are_given || output->asked)) continue;
        void *target = output->asked ? output->asked->data : NULL;
        if (target && output->asked->bytes < output->bytes) {
            return fail(FERRULE_BUFFER_TOO_SMALL, "output %q has the shape %t, which takes %d bytes, but its buffer has %d",
                        code->outputs[n].name, output->asked, (int64_t)output->bytes, (int64_t)output->asked->bytes);
        }
        if (!target || (are_given && !is_safe_target(run, n))) {
            total += output->bytes;
            if (total > run->model->memory_bytes) return too_large(total, "the result");
            target = output->own = take_parcel(run->model->shelf, n, (size_t)output->bytes);
            if (!target) return too_large(total, "the result");
        }
        if (are_given) result_tensor(run, n)->data = AS_WORD(target);
    }
    return FERRULE_OK;
}

/* Far apart from run to run, since each random kernel counts on from it. */
static int64_t next_seed(FerruleModel *model) {
    const uint64_t golden_ratio = 0x9E3779B97F4A7C15;
    return (int64_t)((ADD(&model->seed, golden_ratio) ^ (uint64_t)system_process_id() << 32) >> 1);
}

static FerruleStatus stopped(void) { return fail(FERRULE_STOPPED, "the run was stopped, because its stop flag is set"); }

static FerruleStatus drive(const Run *run, const int64_t *stop) {
    FerruleModel *model = run->model;
    Frame *frame = run->frame;
    if (stop && LOAD(stop)) return stopped();
    bool is_long = run->variant->work < 0 || ((int64_t *)frame)[run->variant->work] > PARALLEL_WORK;
    frame->threads = is_long ? (int64_t)model->workers.threads : 1;
    frame->stop = AS_WORD(stop);
    if (run->variant->draws_random) frame->seed = next_seed(model);
    frame->only_prologue = 0;
    frame->position = 0;
    for (;;) {
        if (frame->threads > 1) wake_workers(&model->workers);
        int64_t outcome = model->code->run(frame);
        if (outcome == RUN_DONE) return FERRULE_OK;
        if (outcome == RUN_STOPPED) return stopped();
        if (outcome != RUN_NEEDS_MEMORY) break;
        FerruleStatus status = grow_arena(model, run->workspace, (uint64_t)frame->needed);
        if (status) return status;
    }
    const Cause *cause = find_cause(run->variant, frame);
    return cause ? report_cause(cause, frame, run->workspace) : fail(FERRULE_FAIL, "an input changed during the run");
}

static void deliver(const Run *run) {
    for (size_t n = 0; n < run->model->code->output_count; n++) {
        Delivery *output = &run->workspace->outputs[n];
        if (!output->asked) continue;
        if (!output->asked->data) {
            output->asked->data = output->own;
            output->asked->bytes = (size_t)output->bytes;
            output->own = NULL;
        }
        const void *result = AS_POINTER(result_tensor(run, n)->data);
        if (output->bytes && result != output->asked->data) memmove(output->asked->data, result, (size_t)output->bytes);
    }
}

/* Afterwards, `end_run` is due whatever the status. */
static FerruleStatus begin_run(Run *run, const FerruleTensor *inputs, size_t input_count, FerruleTensor *outputs,
                               size_t output_count) {
    if (!run->model) return fail(FERRULE_INVALID_ARGUMENT, "the model is NULL");
    if ((input_count && !inputs) || (output_count && !outputs)) {
        return fail(FERRULE_INVALID_ARGUMENT, "a list of tensors is NULL, but its count is not 0");
    }
    if (!(run->workspace = take_workspace(run->model))) return no_memory();
    FerruleStatus status = take_outputs(run->model->code, run->workspace, outputs, output_count);
    if (!status) status = take_inputs(run->model->code, run->workspace, inputs, input_count);
    if (!status) status = choose_variant(run);
    return status ? status : describe_outputs(run, true);
}

static void end_run(const Run *run) {
    if (!run->workspace) return;
    for (size_t n = 0; n < run->model->code->output_count; n++) ferrule_free(run->workspace->outputs[n].own);
    return_workspace(run->model, run->workspace);
}

FERRULE_API FerruleStatus ferrule_run(FerruleModel *model, const FerruleTensor *inputs, size_t input_count,
                                      FerruleTensor *outputs, size_t output_count, const FerruleRunOptions *options) {
    if (options && options->size < FIRST_RUN_OPTIONS_BYTES) {
        return fail(FERRULE_INVALID_ARGUMENT, "set the options' `size` to sizeof(FerruleRunOptions)");
    }
    Run run = {model};
    FerruleStatus status = begin_run(&run, inputs, input_count, outputs, output_count);
    if (!status) status = find_memory(&run, true);
    if (!status) status = drive(&run, options ? options->stop : NULL);
    if (!status) status = describe_outputs(&run, false);
    if (!status) status = find_memory(&run, false);
    if (!status) deliver(&run);
    end_run(&run);
    if (options && options->error && options->error_size) {
        const char *text = status ? ferrule_last_error() : "";
        size_t length = strlen(text) < options->error_size ? strlen(text) : options->error_size - 1;
        memcpy(options->error, text, length);
        options->error[length] = 0;
    }
    return status;
}

FERRULE_API FerruleStatus ferrule_measure(FerruleModel *model, const FerruleTensor *inputs, size_t input_count,
                                          FerruleTensor *outputs, size_t output_count) {
    Run run = {model};
    FerruleStatus status = begin_run(&run, inputs, input_count, outputs, output_count);
    for (size_t n = 0; !status && n < model->code->output_count; n++) {
        const Delivery *output = &run.workspace->outputs[n];
        if (!output->asked) continue;
        output->asked->type = run.variant->results[n].type;
        output->asked->bytes = (size_t)output->bytes;
        if (!run.variant->results[n].is_given) output->asked->rank = -1;
    }
    end_run(&run);
    return status;
}

FERRULE_API void ferrule_stop(int64_t *flag) {
    if (flag) STORE(flag, 1);
}
