/* stress FOLDER RUNS: eight threads share the encoder. A third of their feeds are wrong. */
#include <pthread.h>

#include "expect.h"

#define THREADS 8

static FerruleModel *model;
static FerruleTensor expected[LONGEST + 1];
static int runs;

static void run_wrong(Feed *feed, int kind, FerruleTensor *outputs) {
    size_t count = 3;
    int64_t stop = kind == 7;
    static const char *texts[] = {"holds the index", "no input named", "lacks",   "is int32",
                                  "rank 2, not 1",   "do not broadcast", "its data has", "stopped"};
    if (kind == 0) feed->data[0][1] = -100000;
    if (kind == 1) feed->inputs[1].name = "mask";
    if (kind == 2) count = 2;
    if (kind == 3) feed->inputs[2].type = FERRULE_INT32;
    if (kind == 4) feed->inputs[0].rank = 1;
    if (kind == 5) feed->inputs[2].shape[1]--;
    if (kind == 6) feed->inputs[0].bytes--;
    FerruleRunOptions options = {.size = sizeof options, .stop = &stop};
    EXPECT(ferrule_run(model, feed->inputs, count, outputs, 2, &options) != FERRULE_OK);
    EXPECT(strstr(ferrule_last_error(), texts[kind]) && !outputs[0].data && !outputs[1].data);
}

static void *work(void *seed_as_pointer) {
    unsigned seed = (unsigned)(size_t)seed_as_pointer;
    for (int turn = 0; turn < runs / THREADS; turn++) {
        Feed feed;
        FerruleTensor outputs[2] = {{0}};
        int length = 3 + rand_r(&seed) % (LONGEST - 2);
        int kind = rand_r(&seed) % 24;
        fill(&feed, length);
        if (kind < 8) {
            run_wrong(&feed, kind, outputs);
            continue;
        }
        EXPECT(ferrule_run(model, feed.inputs, 3, outputs, 2, NULL) == FERRULE_OK);
        EXPECT(outputs[0].bytes == expected[length].bytes && outputs[1].shape[1] == length);
        EXPECT(!memcmp(outputs[0].data, expected[length].data, outputs[0].bytes));
        ferrule_free(outputs[0].data);
        ferrule_free(outputs[1].data);
    }
    return NULL;
}

int main(int count, char **arguments) {
    runs = atoi(arguments[2]);
    FerruleOptions options = {.size = sizeof options, .threads = 1};
    EXPECT(ferrule_open(arguments[1], &options, &model) == FERRULE_OK);
    for (int length = 3; length <= LONGEST; length++) {
        Feed feed;
        fill(&feed, length);
        EXPECT(ferrule_run(model, feed.inputs, 3, &expected[length], 1, NULL) == FERRULE_OK);
    }
    ferrule_close(model);

    options.threads = 3;
    EXPECT(ferrule_open(arguments[1], &options, &model) == FERRULE_OK);
    pthread_t threads[THREADS];
    for (size_t n = 0; n < THREADS; n++) EXPECT(!pthread_create(&threads[n], NULL, work, (void *)n));
    for (size_t n = 0; n < THREADS; n++) pthread_join(threads[n], NULL);
    ferrule_close(model);
    for (int length = 3; length <= LONGEST; length++) ferrule_free(expected[length].data);
    return 0;
}
