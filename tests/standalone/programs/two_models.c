/* two_models FIRST SECOND: links two encoders, and prints the first number that each gives. */
#include "expect.h"

FERRULE_DECLARE(first);
FERRULE_DECLARE(second);

int main(int count, char **arguments) {
    FerruleOptions options[] = {{sizeof options[0], .code = ferrule_code_first()},
                                {sizeof options[1], .code = ferrule_code_second()}};
    FerruleModel *models[2];
    Feed feed;
    fill(&feed, LONGEST);
    for (int n = 0; n < 2; n++) EXPECT(ferrule_open(arguments[n + 1], &options[n], &models[n]) == FERRULE_OK);
    for (int n = 0; n < 2; n++) {
        FerruleTensor states = {0};
        EXPECT(ferrule_run(models[n], feed.inputs, 3, &states, 1, NULL) == FERRULE_OK);
        printf("%.7g\n", *(float *)states.data);
        ferrule_free(states.data);
        ferrule_close(models[n]);
    }
    return 0;
}
