/* Runs the model beside its library on feeds.bin, and writes results.bin. harness.py has the other end.
 *
 * It declares what it needs of the C library, so that it builds for other systems without their headers.
 */
#include "ferrule.h"

void *fopen(const char *path, const char *mode);
size_t fread(void *target, size_t size, size_t count, void *file);
size_t fwrite(const void *source, size_t size, size_t count, void *file);
int fclose(void *file);
int puts(const char *text);
void *calloc(size_t count, size_t size);
void free(void *data);
void exit(int status);

typedef struct {
    int64_t threads;
    int64_t timed_runs;
    int64_t input_count;
    char cpu[32];
} Request;

/* A tensor in either file, whatever the width of a pointer. Its data follows, after an input's name. */
typedef struct {
    int64_t bytes;
    int32_t type;
    int32_t rank;
    int64_t shape[FERRULE_MAX_RANK];
} Head;

#define NAME_BYTES 256

static void check(FerruleStatus status) {
    if (status == FERRULE_OK) return;
    puts(ferrule_last_error());
    exit(status);
}

static int64_t nanoseconds(void) {
#ifdef _WIN32
    return 0;
#else
    int clock_gettime(int clock, long time[2]);
    long now[2];
    clock_gettime(1, now);
    return (int64_t)now[0] * 1000000000 + now[1];
#endif
}

int main(void) {
    Request request;
    void *file = fopen("feeds.bin", "rb");
    fread(&request, sizeof request, 1, file);
    size_t input_count = (size_t)request.input_count;
    FerruleTensor *inputs = calloc(input_count + 1, sizeof *inputs);
    for (FerruleTensor *input = inputs; input < inputs + input_count; input++) {
        Head head;
        fread(&head, sizeof head, 1, file);
        *input = (FerruleTensor){.bytes = (size_t)head.bytes, .type = head.type, .rank = head.rank};
        for (int axis = 0; axis < FERRULE_MAX_RANK; axis++) input->shape[axis] = head.shape[axis];
        char *name = calloc(NAME_BYTES, 1);
        fread(name, 1, NAME_BYTES, file);
        input->name = name;
        input->data = calloc(input->bytes + !input->bytes, 1);
        fread(input->data, 1, input->bytes, file);
    }
    fclose(file);

    FerruleModel *model;
    FerruleOptions options = {.size = sizeof options, .threads = (size_t)request.threads, .cpu = request.cpu};
    check(ferrule_open(NULL, &options, &model));
    puts(ferrule_cpu(model));
    size_t output_count = ferrule_output_count(model);
    FerruleTensor *outputs = calloc(output_count, sizeof *outputs);
    check(ferrule_run(model, inputs, input_count, outputs, output_count, NULL));

    file = fopen("results.bin", "wb");
    int64_t count = (int64_t)output_count;
    fwrite(&count, sizeof count, 1, file);
    for (FerruleTensor *output = outputs; output < outputs + output_count; output++) {
        Head head = {(int64_t)output->bytes, output->type, output->rank};
        for (int axis = 0; axis < FERRULE_MAX_RANK; axis++) head.shape[axis] = output->shape[axis];
        fwrite(&head, sizeof head, 1, file);
        fwrite(output->data, 1, output->bytes, file);
    }
    for (int64_t n = 0; n < request.timed_runs; n++) {
        int64_t time = -nanoseconds();
        for (size_t m = 0; m < output_count; m++) {
            ferrule_free(outputs[m].data);
            outputs[m].data = NULL;
        }
        check(ferrule_run(model, inputs, input_count, outputs, output_count, NULL));
        time += nanoseconds();
        fwrite(&time, sizeof time, 1, file);
    }
    fclose(file);

    ferrule_close(model);
    for (size_t n = 0; n < output_count; n++) ferrule_free(outputs[n].data);
    for (size_t n = 0; n < input_count; n++) {
        free(inputs[n].data);
        free((char *)inputs[n].name);
    }
    free(inputs);
    free(outputs);
    return 0;
}

/* The entry of a program that is linked without a C compiler's start-up code. */
void start(void) { exit(main()); }
