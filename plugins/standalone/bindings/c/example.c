/* Embeds a sentence's tokens with a compiled BERT-like model. The argument is its folder. */
#include <stdio.h>

#include "ferrule.h"

int main(int count, char **arguments) {
    int64_t ids[] = {101, 7592, 2088, 102}, mask[] = {1, 1, 1, 1}, types[] = {0, 0, 0, 0};
    FerruleTensor inputs[] = {
        {"input_ids", ids, sizeof ids, FERRULE_INT64, 2, {1, 4}},
        {"attention_mask", mask, sizeof mask, FERRULE_INT64, 2, {1, 4}},
        {"token_type_ids", types, sizeof types, FERRULE_INT64, 2, {1, 4}},
    };
    const char *folder = count > 1 ? arguments[1] : NULL; /* NULL is the library's own. */
    FerruleTensor states = {0};
    FerruleModel *model;
    if (ferrule_open(folder, NULL, &model) || ferrule_run(model, inputs, 3, &states, 1, NULL)) {
        fprintf(stderr, "%s\n", ferrule_last_error());
        return 1;
    }
    const float *x = states.data;
    printf("%d %d %d\n", (int)states.shape[0], (int)states.shape[1], (int)states.shape[2]);
    printf("%.7g %.7g %.7g %.7g\n", x[0], x[1], x[2], x[3]);
    ferrule_free(states.data);
    ferrule_close(model);
    return 0;
}
