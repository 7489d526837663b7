/* `OrtGetApiBase`, and the table of functions that it leads to. */

/* The table only grows at its end, so a later program works as long as it calls nothing that came later. */
#define ORT_NEWEST_API 49
#define ROOM_FOR_LATER 256

typedef void Entry(void);

static OrtStatus *not_implemented(const char *name) {
    return refusal(ORT_NOT_IMPLEMENTED, "%s is not implemented: this library is one model, compiled by Ferrule", name);
}

static OrtStatus *came_later(void) { return not_implemented("A function from after onnxruntime " ORT_VERSION); }

static OrtStatus *in_another_table(void) { return not_implemented("Editing or compiling models, or adding providers,"); }

/* Success, for a function that returns a status. Nothing or 0, for one that has no way to fail. */
static void *do_nothing(void) { return NULL; }

static void release(void *object) { free(object); }

/* Bindings read these tables when they start, whether or not they use them. */
static Entry *const *another_table(void) {
    static Entry *const table[128] = {[0 ... 127] = (Entry *)in_another_table};
    return table;
}

#define WORKS(name)
#define AS(name, function)
#define MISSING(name)                                                                                                  \
    static OrtStatus *missing_##name(void) { return not_implemented(#name); }
#include "functions.h"
#undef WORKS
#undef AS
#undef MISSING

static const struct {
    Entry *known[ORT_KNOWN_FUNCTIONS];
    Entry *later[ROOM_FOR_LATER];
} ort_api = {
    {
#define WORKS(name) (Entry *)name,
#define AS(name, function) (Entry *)function,
#define MISSING(name) (Entry *)missing_##name,
#include "functions.h"
    },
    {[0 ... ROOM_FOR_LATER - 1] = (Entry *)came_later},
};

static const void *GetApi(uint32_t version) { return version >= 1 && version <= ORT_NEWEST_API ? &ort_api : NULL; }

static const char *GetVersionString(void) { return ORT_VERSION; }

FERRULE_API const void *OrtGetApiBase(void) {
    static Entry *const base[] = {(Entry *)GetApi, (Entry *)GetVersionString};
    return base;
}

FERRULE_API OrtStatus *OrtSessionOptionsAppendExecutionProvider_CPU(OrtSessionOptions *options, int use_arena) {
    return NULL;
}

/* Bindings link to these, whether or not they are asked for another provider. */
#define OTHER_PROVIDER(name)                                                                                           \
    FERRULE_API OrtStatus *OrtSessionOptionsAppendExecutionProvider_##name(void) {                                     \
        return not_implemented("OrtSessionOptionsAppendExecutionProvider_" #name);                                     \
    }

OTHER_PROVIDER(CUDA)
OTHER_PROVIDER(CoreML)
OTHER_PROVIDER(DML)
OTHER_PROVIDER(Nnapi)
