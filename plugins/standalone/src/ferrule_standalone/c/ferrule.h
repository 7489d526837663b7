/* The C API of a model that `ferrule compile` wrote. It is the same for every model.
 *
 * Later versions only add to it: functions, statuses, and fields at the end of the structs that start with `size`.
 * Any number of threads may use one model at once, except that nothing may overlap `ferrule_close`. Text is UTF-8.
 */
#ifndef FERRULE_H
#define FERRULE_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
#define FERRULE_EXTERN extern "C"
#else
#define FERRULE_EXTERN extern
#endif
#ifndef FERRULE_API
#define FERRULE_API FERRULE_EXTERN
#endif

#define FERRULE_API_VERSION 1
#define FERRULE_MAX_RANK 16

typedef int32_t FerruleStatus;
enum {
    FERRULE_OK = 0,
    FERRULE_FAIL = 1,             /* Sizes that do not fit together at some node. */
    FERRULE_INVALID_ARGUMENT = 2, /* A wrong name, type, shape, index or option. */
    FERRULE_NO_SUCH_FILE = 3,
    FERRULE_BAD_WEIGHTS = 4, /* They are cut short, or belong to another library. */
    FERRULE_UNSUPPORTED_CPU = 5,
    FERRULE_NOT_COMPILED = 6, /* The inputs need code that this library lacks. */
    FERRULE_STOPPED = 7,
    FERRULE_OUT_OF_MEMORY = 8,
    FERRULE_BUFFER_TOO_SMALL = 9
};

/* Element types have ONNX's codes, also those not listed. A type under 8 bits takes a byte. */
enum {
    FERRULE_FLOAT = 1,
    FERRULE_UINT8 = 2,
    FERRULE_INT8 = 3,
    FERRULE_UINT16 = 4,
    FERRULE_INT16 = 5,
    FERRULE_INT32 = 6,
    FERRULE_INT64 = 7,
    FERRULE_BOOL = 9, /* A byte that is 0 or 1. */
    FERRULE_FLOAT16 = 10,
    FERRULE_DOUBLE = 11,
    FERRULE_UINT32 = 12,
    FERRULE_UINT64 = 13,
    FERRULE_BFLOAT16 = 16
};

typedef struct FerruleModel FerruleModel;
typedef struct FerruleCode FerruleCode;

/* A row-major tensor. Without a name, it is the input or output at its own position. */
typedef struct FerruleTensor {
    const char *name;
    void *data;
    size_t bytes; /* How much memory there is at `data`. */
    int32_t type;
    int32_t rank;
    int64_t shape[FERRULE_MAX_RANK];
} FerruleTensor;

/* An input or an output, as the model declares it. It lives as long as the library. */
typedef struct FerruleInfo {
    const char *name;
    int32_t type;
    int32_t rank;            /* -1 if it is not declared. */
    const int64_t *shape;    /* -1 for a free size. */
    const char *const *axes; /* The name of each free size, or "". */
} FerruleInfo;

/* Zero means the default for every field but `size`, which is the struct's own. */
typedef struct FerruleOptions {
    size_t size;
    size_t threads;          /* With the caller's. By default, one for each physical core that the process may use. */
    const char *cpu;         /* An instruction set that `ferrule.json` lists. By default, the best one that runs. */
    const FerruleCode *code; /* Which model, in a program that links several. */
} FerruleOptions;

typedef struct FerruleRunOptions {
    size_t size;
    const int64_t *stop; /* The run ends before its next kernel once this is not 0. See `ferrule_stop`. */
    char *error;         /* Also gets the error's text, for a caller that reads it on another thread. */
    size_t error_size;
} FerruleRunOptions;

/* `FERRULE_DECLARE(encoder)` declares `ferrule_code_encoder()`, for a model compiled with `--name encoder`. */
#define FERRULE_DECLARE(name) FERRULE_EXTERN const FerruleCode *ferrule_code_##name(void)

/* The library's FERRULE_API_VERSION. It has all that an equal or lower version has. */
FERRULE_API int32_t ferrule_api_version(void);

/* Map the weights in `folder`, or beside the library if that is NULL. `options` may be NULL. */
FERRULE_API FerruleStatus ferrule_open(const char *folder, const FerruleOptions *options, FerruleModel **model);

/* End the model's threads and free its memory. Outputs stay valid. NULL is allowed. */
FERRULE_API void ferrule_close(FerruleModel *model);

FERRULE_API size_t ferrule_input_count(const FerruleModel *model);
FERRULE_API size_t ferrule_output_count(const FerruleModel *model);

/* NULL past the last one. */
FERRULE_API const FerruleInfo *ferrule_input(const FerruleModel *model, size_t index);
FERRULE_API const FerruleInfo *ferrule_output(const FerruleModel *model, size_t index);

/* The instruction set in use. */
FERRULE_API const char *ferrule_cpu(const FerruleModel *model);

/* Run the model on all of its inputs, which it only reads, and get any of its outputs. `options` may be NULL.
 *
 * Each output gets its type and shape. If its `data` is NULL, it also gets new memory and its `bytes`; pass that to
 * `ferrule_free`. Otherwise the result is written to `data`, which may overlap an input. A failed run allocates
 * nothing. After FERRULE_BUFFER_TOO_SMALL, the output that the error names has its type and shape.
 */
FERRULE_API FerruleStatus ferrule_run(FerruleModel *model, const FerruleTensor *inputs, size_t input_count,
                                      FerruleTensor *outputs, size_t output_count, const FerruleRunOptions *options);

/* Check the inputs, and set the type, shape and `bytes` of each output, without running a kernel.
 * An output whose shape depends on data gets the rank -1 and 0 bytes. */
FERRULE_API FerruleStatus ferrule_measure(FerruleModel *model, const FerruleTensor *inputs, size_t input_count,
                                          FerruleTensor *outputs, size_t output_count);

/* For `data` that `ferrule_run` allocated. NULL is allowed. */
FERRULE_API void ferrule_free(void *data);

/* Stop the runs that have this flag in their options, from any thread or a signal handler. It stays set. */
FERRULE_API void ferrule_stop(int64_t *flag);

/* Why this thread's last failed call failed, or "". Its next failure replaces the text. */
FERRULE_API const char *ferrule_last_error(void);

#endif
