/* api FOLDER: each promise of version 1 of ferrule.h, on the encoder. */
#include <dirent.h>
#include <sys/wait.h>
#include <unistd.h>

#include "expect.h"

_Static_assert(sizeof(FerruleTensor) == 160 && offsetof(FerruleTensor, data) == 8, "");
_Static_assert(offsetof(FerruleTensor, bytes) == 16 && offsetof(FerruleTensor, type) == 24, "");
_Static_assert(offsetof(FerruleTensor, rank) == 28 && offsetof(FerruleTensor, shape) == 32, "");
_Static_assert(offsetof(FerruleInfo, type) == 8 && offsetof(FerruleInfo, rank) == 12, "");
_Static_assert(offsetof(FerruleInfo, shape) == 16 && offsetof(FerruleInfo, axes) == 24, "");
_Static_assert(offsetof(FerruleOptions, threads) == 8 && offsetof(FerruleOptions, cpu) == 16, "");
_Static_assert(offsetof(FerruleOptions, code) == 24 && offsetof(FerruleRunOptions, stop) == 8, "");
_Static_assert(offsetof(FerruleRunOptions, error) == 16 && offsetof(FerruleRunOptions, error_size) == 24, "");

static FerruleModel *model;
static Feed feed;
static FerruleTensor expected;

static int count_threads(void) {
    int count = 0;
    DIR *tasks = opendir("/proc/self/task");
    for (struct dirent *entry; (entry = readdir(tasks));) count += entry->d_name[0] != '.';
    closedir(tasks);
    return count;
}

static FerruleStatus run(FerruleTensor *outputs, size_t count) {
    return ferrule_run(model, feed.inputs, 3, outputs, count, NULL);
}

static void describes_itself(void) {
    EXPECT(ferrule_api_version() >= 1 && ferrule_input_count(model) == 3 && ferrule_output_count(model) == 2);
    const FerruleInfo *states = ferrule_output(model, 0);
    EXPECT(!strcmp(states->name, "states") && states->type == FERRULE_FLOAT && states->rank == 3);
    EXPECT(states->shape[1] == -1 && states->shape[2] == WIDTH);
    EXPECT(!strcmp(states->axes[1], "length") && !strcmp(states->axes[2], ""));
    EXPECT(!strcmp(ferrule_input(model, 2)->name, "token_type_ids") && !ferrule_input(model, 3));
    EXPECT(!strncmp(ferrule_cpu(model), "avx", 3) || !strncmp(ferrule_cpu(model), "neon", 4));
}

static void measures_without_running(void) {
    FerruleTensor outputs[] = {{"kept"}, {"states"}};
    EXPECT(ferrule_measure(model, feed.inputs, 3, outputs, 2) == FERRULE_OK);
    EXPECT(outputs[0].rank == -1 && outputs[0].type == FERRULE_INT64 && outputs[0].bytes == 0);
    EXPECT(outputs[1].shape[1] == LONGEST && outputs[1].bytes == expected.bytes && !outputs[1].data);
}

static void writes_into_buffers(void) {
    static float states[LONGEST * WIDTH + 1];
    int64_t kept[2 * LONGEST];
    states[LONGEST * WIDTH] = 7;
    FerruleTensor outputs[] = {{"states", states, sizeof states}, {"kept", kept, sizeof kept}};
    EXPECT(run(outputs, 2) == FERRULE_OK && outputs[0].data == states && outputs[0].bytes == sizeof states);
    EXPECT(!memcmp(states, expected.data, expected.bytes) && states[LONGEST * WIDTH] == 7);
    EXPECT(outputs[1].shape[1] == LONGEST && kept[2 * LONGEST - 1] == LONGEST - 1);
    for (int n = 0; n < 2; n++) {
        FerruleTensor small[] = {{"states"}, {"kept"}};
        small[n].data = kept;
        small[n].bytes = 8;
        EXPECT_ERROR(run(small, 2), FERRULE_BUFFER_TOO_SMALL, "but its buffer has 8");
        EXPECT(small[n].shape[1] == LONGEST && !small[1 - n].data);
    }
}

static void allows_an_output_over_an_input(void) {
    int64_t *shared = malloc(expected.bytes);
    memcpy(shared, feed.data[1], sizeof feed.data[1]);
    feed.inputs[1].data = shared;
    FerruleTensor outputs[] = {{"states", shared, expected.bytes}, {"kept"}};
    EXPECT(run(outputs, 2) == FERRULE_OK && !memcmp(shared, expected.data, expected.bytes));
    EXPECT(outputs[1].shape[1] == LONGEST);
    ferrule_free(outputs[1].data);
    free(shared);
    fill(&feed, LONGEST);
}

static void refuses_wrong_calls(const char *folder) {
    FerruleModel *other = model;
    FerruleTensor twice[] = {{"kept"}, {"kept"}}, unknown = {"state"}, three[3] = {{0}};
    EXPECT_ERROR(ferrule_open("/no/such/folder", NULL, &other), FERRULE_NO_SUCH_FILE, "/no/such/folder/model.weights");
    EXPECT(!other);
    EXPECT_ERROR(ferrule_open(folder, NULL, NULL), FERRULE_INVALID_ARGUMENT, "no place");
    EXPECT_ERROR(ferrule_open(folder, &(FerruleOptions){0}, &other), FERRULE_INVALID_ARGUMENT, "`size`");
    FerruleOptions options = {.size = sizeof options, .cpu = "mmx"};
    EXPECT_ERROR(ferrule_open(folder, &options, &other), FERRULE_INVALID_ARGUMENT, "'mmx', but for '");
    EXPECT_ERROR(ferrule_run(NULL, feed.inputs, 3, NULL, 0, NULL), FERRULE_INVALID_ARGUMENT, "NULL");
    EXPECT_ERROR(ferrule_run(model, NULL, 3, NULL, 0, NULL), FERRULE_INVALID_ARGUMENT, "NULL");
    EXPECT_ERROR(run(twice, 2), FERRULE_INVALID_ARGUMENT, "asked for twice");
    EXPECT_ERROR(run(&unknown, 1), FERRULE_INVALID_ARGUMENT, "Did you mean 'states'?");
    EXPECT_ERROR(run(three, 3), FERRULE_INVALID_ARGUMENT, "past the model's last");
    ferrule_close(NULL);
    ferrule_free(NULL);

#define EXPECT_REFUSED(change, text)                                                                                   \
    feed.inputs[0].change;                                                                                             \
    EXPECT_ERROR(run(NULL, 0), FERRULE_INVALID_ARGUMENT, text);                                                        \
    fill(&feed, LONGEST)

    EXPECT_REFUSED(name = "attention_mask", "'attention_mask' twice");
    EXPECT_REFUSED(name = "a\033[2J", "named 'a\\x1b[2J'");
    EXPECT_REFUSED(data = NULL, "its data has 0");
    EXPECT_REFUSED(type = -3, "the type -3");
    EXPECT_REFUSED(type = 8, "the type 8");
    EXPECT_REFUSED(rank = 17, "rank 17; the limit is 16");
    EXPECT_REFUSED(shape[0] = -1, "no tensor can have");
    EXPECT_REFUSED(shape[0] = INT64_MAX, "no tensor can have");
}

/* Outputs that are large enough to be recycled. The one that is returned outlives the model. */
static float *recycles_only_what_was_freed(void) {
    static int64_t zeros[4 * LONGEST], ones[4 * LONGEST];
    for (int n = 0; n < 4 * LONGEST; n++) ones[n] = 1;
    FerruleTensor inputs[3], outputs[3] = {{0}};
    for (int n = 0; n < 3; n++) {
        inputs[n] = (FerruleTensor){NULL, n == 1 ? ones : zeros, sizeof ones, FERRULE_INT64, 2, {4, LONGEST}};
    }
    for (int n = 0; n < 2; n++) EXPECT(ferrule_run(model, inputs, 3, &outputs[n], 1, NULL) == FERRULE_OK);
    EXPECT(outputs[0].data != outputs[1].data);
    uintptr_t freed = (uintptr_t)outputs[0].data;
    ferrule_free(outputs[0].data);
    EXPECT(ferrule_run(model, inputs, 3, &outputs[2], 1, NULL) == FERRULE_OK && (uintptr_t)outputs[2].data == freed);
    EXPECT(!memcmp(outputs[1].data, outputs[2].data, outputs[1].bytes));
    ferrule_free(outputs[1].data);
    return outputs[2].data;
}

static void stops_and_copies_the_error(void) {
    int64_t flag = 0;
    char error[12];
    FerruleRunOptions options = {sizeof options, &flag, error, sizeof error};
    EXPECT(ferrule_run(model, feed.inputs, 3, NULL, 0, &options) == FERRULE_OK && !*error);
    ferrule_stop(&flag);
    EXPECT(ferrule_run(model, feed.inputs, 3, NULL, 0, &options) == FERRULE_STOPPED && !strcmp(error, "the run was"));
}

static void works_after_a_fork(void) {
    pid_t child = fork();
    if (!child) {
        FerruleTensor states = {0};
        EXPECT(run(&states, 1) == FERRULE_OK && !memcmp(states.data, expected.data, expected.bytes));
        EXPECT(count_threads() == 3);
        ferrule_close(model);
        _exit(0);
    }
    int status;
    EXPECT(waitpid(child, &status, 0) == child && status == 0);
}

int main(int count, char **arguments) {
    FerruleOptions options = {.size = sizeof options, .threads = 3};
    EXPECT(!strcmp(ferrule_last_error(), "") && ferrule_open(arguments[1], &options, &model) == FERRULE_OK);
    fill(&feed, LONGEST);
    EXPECT(run(&expected, 1) == FERRULE_OK && expected.bytes == LONGEST * WIDTH * sizeof(float));
    EXPECT(count_threads() == 3);
    describes_itself();
    measures_without_running();
    writes_into_buffers();
    allows_an_output_over_an_input();
    refuses_wrong_calls(arguments[1]);
    stops_and_copies_the_error();
    works_after_a_fork();
    float *kept = recycles_only_what_was_freed();
    ferrule_close(model);
    EXPECT(kept[0] == kept[WIDTH]);
    ferrule_free(kept);
    printf("%.7g\n", *(float *)expected.data);
    ferrule_free(expected.data);
    return 0;
}
