/* unloading LIBRARY: a library stays loaded while a model's threads may run its code, and no longer. */
#include <assert.h>
#include <dlfcn.h>

#include "ferrule.h"

static int is_loaded(const char *path) {
    void *library = dlopen(path, RTLD_LAZY | RTLD_NOLOAD);
    if (library) dlclose(library);
    return library != NULL;
}

int main(int count, char **arguments) {
    const char *path = arguments[1];
    void *library = dlopen(path, RTLD_NOW);
    FerruleOptions options = {.size = sizeof options, .threads = 2};
    FerruleModel *model;
    assert(((__typeof__(&ferrule_open))dlsym(library, "ferrule_open"))(NULL, &options, &model) == FERRULE_OK);
    dlclose(library);
    assert(is_loaded(path));

    library = dlopen(path, RTLD_NOW);
    ((__typeof__(&ferrule_close))dlsym(library, "ferrule_close"))(model);
    dlclose(library);
    assert(!is_loaded(path));
    return 0;
}
