/* Each thread's last error. */

static uint64_t error_key; /* Plus one, so that 0 means none yet. */

static bool find_error_key(uint64_t *key) {
    if (!LOAD(&error_key)) {
        if (!system_create_key(key)) return false;
        if (!SWAP_IF(&error_key, 0, *key + 1)) system_delete_key(*key);
    }
    *key = LOAD(&error_key) - 1;
    return true;
}

static FerruleStatus report(FerruleStatus status, const Text *text) {
    uint64_t key;
    if (!find_error_key(&key)) return status;
    char *kept = system_get_local(key);
    if (!kept) {
        kept = malloc(MAX_TEXT_BYTES);
        if (!kept || !system_set_local(key, kept)) {
            free(kept);
            return status;
        }
    }
    memcpy(kept, text->bytes, text->length + 1);
    return status;
}

static FerruleStatus fail(FerruleStatus status, const char *format, ...) {
    Text text = {0};
    va_list values;
    va_start(values, format);
    put_values(&text, format, values);
    va_end(values);
    return report(status, &text);
}

static FerruleStatus too_large(uint64_t bytes, const char *subject) {
    return fail(FERRULE_OUT_OF_MEMORY,
                "%s needs %G of memory, which is more than this machine can give (it has %G). "
                "Use a smaller batch or shorter inputs.",
                subject, bytes, system_memory_bytes());
}

static FerruleStatus no_memory(void) { return fail(FERRULE_OUT_OF_MEMORY, "the system has no memory left"); }

FERRULE_API const char *ferrule_last_error(void) {
    uint64_t key = LOAD(&error_key);
    const char *kept = key ? system_get_local(key - 1) : NULL;
    return kept ? kept : "";
}
