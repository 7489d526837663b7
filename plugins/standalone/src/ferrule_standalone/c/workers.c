/* A model's threads. They start with the first run that is worth sharing, and sleep when no run comes. */

typedef struct Workers Workers;

typedef struct {
    Thread thread;
    Workers *all;
    int64_t number;
} Worker;

struct Workers {
    Pool *pool; /* NULL if the caller's thread is the only one. */
    int64_t (*work)(Pool *pool, int64_t number);
    size_t threads; /* With the caller's. */
    void *library;  /* Node unloads its libraries at exit, which must not take the code from under a thread. */
    Worker *list;
    size_t started;
    int64_t starting_in; /* The process in which they are being started, or have been, */
    int64_t running_in;  /* and the one in which that is done. A fork copies no thread. */
    Monitor monitor;
    int64_t wakes;
    int64_t sleepers;
    bool is_closing;
};

static void serve(void *argument) {
    Worker *worker = argument;
    Workers *all = worker->all;
    for (bool is_closing = false; !is_closing;) {
        int64_t wakes = LOAD(&all->wakes);
        all->work(all->pool, worker->number);
        monitor_enter(&all->monitor);
        ADD(&all->sleepers, 1);
        while (LOAD(&all->wakes) == wakes && !all->is_closing) monitor_wait(&all->monitor);
        ADD(&all->sleepers, -1);
        is_closing = all->is_closing;
        monitor_leave(&all->monitor);
    }
}

static bool create_workers(Workers *all, const FerruleCode *code, size_t threads) {
    if (!threads) threads = system_usable_cores();
    all->threads = threads < 1 ? 1 : threads > MAX_THREADS ? MAX_THREADS : threads;
    all->work = code->work;
    if (all->threads == 1) return true;
    all->library = system_hold_library();
    all->list = calloc(all->threads - 1, sizeof(Worker));
    all->pool = system_allocate_pages(sizeof(Pool));
    if (!all->list || !all->pool) return false;
    all->pool->give_way = AS_WORD(system_yield);
    all->pool->threads = 1;
    all->pool->idle_spins = LONG_SPIN;
    return true;
}

/* Where the system refuses another thread, the ones that exist do the work. */
static void start_workers(Workers *all) {
    monitor_create(&all->monitor);
    STORE(&all->sleepers, 0);
    for (all->started = 0; all->started + 1 < all->threads; all->started++) {
        Worker *worker = &all->list[all->started];
        *worker = (Worker){{serve, worker}, all, (int64_t)all->started + 1};
        if (!system_start_thread(&worker->thread)) break;
    }
}

static void wake_workers(Workers *all) {
    int64_t process = system_process_id();
    int64_t previous = LOAD(&all->starting_in);
    if (previous != process && SWAP_IF(&all->starting_in, previous, process)) {
        start_workers(all);
        STORE(&all->running_in, process);
    }
    ADD(&all->wakes, 1);
    if (LOAD(&all->running_in) == process && LOAD(&all->sleepers)) {
        monitor_enter(&all->monitor);
        monitor_wake_all(&all->monitor);
        monitor_leave(&all->monitor);
    }
}

static void destroy_workers(Workers *all) {
    if (all->running_in == system_process_id()) {
        STORE(&all->pool->idle_spins, 0);
        monitor_enter(&all->monitor);
        all->is_closing = true;
        monitor_wake_all(&all->monitor);
        monitor_leave(&all->monitor);
        for (size_t n = 0; n < all->started; n++) system_join_thread(&all->list[n].thread);
        monitor_destroy(&all->monitor);
    }
    if (all->pool) system_free_pages(all->pool, sizeof(Pool));
    free(all->list);
    system_drop_library(all->library);
}
