/* A compiled model as data. `tables.py` writes it, and only a runtime of the same `format` reads it. */
#pragma once

#if defined(_WIN32) && !FERRULE_STATIC
#define FERRULE_API __declspec(dllexport)
#elif defined(_WIN32)
#define FERRULE_API
#else
#define FERRULE_API __attribute__((visibility("default")))
#endif

#include <stdbool.h>

#include "ferrule.h"
#include "layout.h"

enum { CPU_AVX2 = 1, CPU_AVXVNNI = 2, CPU_AVX512 = 4, CPU_AVX512VNNI = 8, CPU_DOTPROD = 16, CPU_AMX = 32 };

/* A size expression in prefix order. The first two are followed by a word, and the others by two expressions. */
enum { EXPRESSION_NUMBER, EXPRESSION_REGISTER, EXPRESSION_ADD, EXPRESSION_MULTIPLY, EXPRESSION_FLOORDIV, EXPRESSION_MIN, EXPRESSION_MAX };

/* In a cause's text, MARK and one of these stand for a value of the run. */
#define MARK '\1'
enum {
    MARK_SIZE = 'A',
    MARK_FOUND,
    MARK_LIMIT,
    MARK_WHERE,
    MARK_LENGTH,
    MARK_DISTANCE,
    MARK_STEP,
    MARK_START,
    MARK_SPAN
};

typedef int64_t Kernel(void *frame, void *operands, int64_t task, void *scratch);

/* The error of a failed instruction. */
typedef struct {
    int32_t position;
    int32_t check; /* Of a kernel, plus one; otherwise 0. */
    FerruleStatus status;
    int32_t input; /* That holds the element which was refused, or -1. */
    const char *text;
    const int64_t *sizes; /* An expression for each MARK_SIZE. */
} Cause;

typedef struct {
    int32_t tensor; /* Its place in the frame's list. */
    int32_t type;
    bool is_given;    /* Whether the host gives its memory. Otherwise it lies in the arena, and data decides its size. */
    int32_t in_place; /* An input whose very memory it may be, or -1. */
} Result;

/* An input whose content the variant was compiled for. */
typedef struct {
    int64_t input;
    int64_t bytes;
    const char *content;
} Pin;

/* The whole model, under one set of assumptions about its inputs. */
typedef struct {
    const int64_t *instructions;
    Kernel *const *kernels;
    size_t kernel_count;
    size_t register_count;
    const int64_t *numbers; /* Pairs of a register and its value. */
    size_t number_count;
    const int64_t *weights; /* Pairs of a register and an offset into the file. */
    size_t weight_count;
    int64_t work; /* The register that tells how long a run is, or -1. */
    bool draws_random;
    const Result *results;
    const Cause *causes;
    size_t cause_count;
    const Pin *pins;
    size_t pin_count;
} Variant;

/* The code for one instruction set. */
typedef struct {
    const char *name;
    uint32_t needs;
    const Variant *const *variants;
    size_t variant_count;
} Tier;

#define WEIGHTS_MAGIC "FERRULEW"
#define WEIGHTS_ID_BYTES 32

typedef struct {
    char magic[8];
    uint64_t version;
    char id[WEIGHTS_ID_BYTES];
} WeightsHeader;

enum { ABOUT_PRODUCER, ABOUT_GRAPH, ABOUT_DOMAIN, ABOUT_DESCRIPTION, ABOUT_GRAPH_DESCRIPTION, ABOUT_COUNT };

struct FerruleCode {
    uint64_t format; /* Stays first in every release. */
    const FerruleInfo *inputs;
    size_t input_count;
    const FerruleInfo *outputs;
    size_t output_count;
    const Tier *tiers; /* Best first. */
    size_t tier_count;
    int64_t (*run)(Frame *frame);
    int64_t (*work)(Pool *pool, int64_t number);
    const char *weights_file;
    const char *weights_id;
    uint64_t weights_bytes;
    /* For onnxruntime's API: the ONNX file, and what it says of itself. */
    uint64_t source_bytes;
    uint64_t source_checksum;
    const char *const *about;
    int64_t version;
    const char *const *metadata; /* Pairs of a key and a value. */
    size_t metadata_count;
};

const FerruleCode *ferrule_own_code(void);
