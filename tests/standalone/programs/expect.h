#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ferrule.h"

#define EXPECT(condition)                                                                                              \
    do {                                                                                                               \
        if (condition) break;                                                                                          \
        printf("line %d: %s (%s)\n", __LINE__, #condition, ferrule_last_error());                                      \
        exit(1);                                                                                                       \
    } while (0)

#define EXPECT_ERROR(call, status, text) EXPECT((call) == (status) && strstr(ferrule_last_error(), text))

#define WIDTH 48
#define LONGEST 64

/* The encoder's inputs, for one sentence. */
typedef struct {
    int64_t data[3][LONGEST];
    FerruleTensor inputs[3];
} Feed;

static inline void fill(Feed *feed, int length) {
    static const char *names[] = {"input_ids", "attention_mask", "token_type_ids"};
    for (int n = 0; n < length; n++) {
        feed->data[0][n] = 37 * n + length;
        feed->data[1][n] = 1;
        feed->data[2][n] = n % 2;
    }
    for (int n = 0; n < 3; n++) {
        feed->inputs[n] = (FerruleTensor){names[n], feed->data[n], 8 * (size_t)length, FERRULE_INT64, 2, {1, length}};
    }
}
