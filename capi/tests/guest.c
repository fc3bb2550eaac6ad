/* What the library takes from the process, and when it can be used. */
#include "harness.h"

#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/sendfile.h>
#include <sys/wait.h>

static int entries(const char *path)
{
    int count = 0;
    DIR *directory = opendir(path);
    CHECK(directory);
    while (readdir(directory))
        count++;
    closedir(directory);
    return count;
}

static int descriptors(void) { return entries("/proc/self/fd"); }
static int threads(void) { return entries("/proc/self/task"); }

static void close_pair(void)
{
    close_side(&a);
    close_side(&b);
}

/* Two contexts, from their start to their end. */
static void whole_life(void)
{
    char got = 0;
    ucp_mem_h region;
    ucp_mem_map_params_t allocate = {UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_FLAGS,
                                     .length = 4096, .flags = UCP_MEM_MAP_ALLOCATE};
    open_pair();
    OK(ucp_mem_map(a.context, &allocate, &region));
    OK(finish(ucp_tag_send_nbx(a.ep, "x", 1, 1, &plain)));
    OK(finish(ucp_tag_recv_nbx(b.worker, &got, 1, 1, ALL_BITS, &plain)));
    EQUAL(got, 'x');
    OK(ucp_mem_unmap(a.context, region));
    close_pair();
}

CASE(no_thread_or_descriptor_outlives_the_last_context)
{
    int had_descriptors = descriptors(), had_threads = threads();
    for (int round = 0; round < 10; round++) {
        whole_life();
        EQUAL(descriptors(), had_descriptors);
        EQUAL(threads(), had_threads);
    }
}

CASE(nothing_runs_after_dlclose)
{
    /* This program is linked with the library, so it opens a copy. */
    Dl_info original;
    char path[32];
    CHECK(dladdr(dlsym(RTLD_DEFAULT, "ucp_cleanup"), &original));
    int from = open(original.dli_fname, O_RDONLY), copy = memfd_create("copy", 0), status;
    while (sendfile(copy, from, NULL, 1 << 30) > 0)
        continue;
    snprintf(path, sizeof path, "/proc/self/fd/%d", copy);

    int had_descriptors = descriptors(), had_threads = threads();
    for (int round = 0; round < 2; round++) {
        void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
        ucp_params_t params = {UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG};
        struct side side;
#define FROM_COPY(name) ((__typeof__(&name))dlsym(library, #name))
        CHECK(library && FROM_COPY(ucp_cleanup) != ucp_cleanup);
        OK(FROM_COPY(ucp_init_version)(1, 22, &params, NULL, &side.context));
        OK(FROM_COPY(ucp_worker_create)(side.context, &(ucp_worker_params_t){0}, &side.worker));
        FROM_COPY(ucp_worker_destroy)(side.worker);
        FROM_COPY(ucp_cleanup)(side.context);
        CHECK(!dlclose(library));
        EQUAL(descriptors(), had_descriptors);
        EQUAL(threads(), had_threads);
    }
    pid_t child = fork();
    if (child == 0)
        _exit(0);
    CHECK(waitpid(child, &status, 0) == child && status == 0);
}

/* The loader holds its lock meanwhile, which a thread needs for its first thread-local destructor. */
CASE(a_plugin_may_clean_up_while_it_is_closed)
{
    char path[] = "/tmp/rucx-plugin.XXXXXX", command[200];
    close(mkstemp(path));
    snprintf(command, sizeof command,
             "echo 'void (*last)(void); __attribute__((destructor)) void f(void) { last(); }' |"
             " ${CC:-cc} -shared -fPIC -x c - -o %s", path);
    EQUAL(system(command), 0);
    void *plugin = dlopen(path, RTLD_NOW);
    unlink(path);
    CHECK(plugin);
    *(void (**)(void))dlsym(plugin, "last") = close_pair;

    int had_descriptors = descriptors(), had_threads = threads();
    open_pair();
    OK(finish(ucp_ep_flush_nbx(a.ep, &plain)));
    /* Closing a worker waits for the async thread, which has then started. */
    struct side third;
    open_side(&third, NULL);
    close_side(&third);
    CHECK(!dlclose(plugin) && !a.worker);
    EQUAL(descriptors(), had_descriptors);
    EQUAL(threads(), had_threads);
}

/* In these, the first life makes the thread-local state that is gone during the second. */
CASE(a_context_works_inside_an_atexit_handler)
{
    whole_life();
    CHECK(!atexit(whole_life));
}

static void destructor(void *done)
{
    whole_life();
    *(int *)done = 1;
}

static void *live_twice(void *done)
{
    pthread_key_t key;
    whole_life();
    CHECK(!pthread_key_create(&key, destructor) && !pthread_setspecific(key, done));
    return NULL;
}

CASE(a_context_works_inside_a_thread_local_destructor)
{
    pthread_t thread;
    int done = 0;
    CHECK(!pthread_create(&thread, NULL, live_twice, &done) && !pthread_join(thread, NULL));
    EQUAL(done, 1);
}

/* Programs call setenv at any time, which frees the list that another thread's getenv is reading. */
CASE(the_async_thread_logs_without_reading_the_environment)
{
    char got, **environment;

    capture_log();
    setenv("UCX_LOG_LEVEL", "info", 1);
    open_side(&a, NULL);
    open_side(&b, NULL);
    environment = environ;
    environ = mmap(NULL, 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    connect_to(&a, &b);
    ucs_status_ptr_t sent = ucp_tag_send_nbx(a.ep, "x", 1, 1, &plain);
    /* With no progress call, only that thread can make the connection. */
    while (!has_logged("connected to"))
        usleep(1000);
    OK(finish(sent));
    OK(finish(ucp_tag_recv_nbx(b.worker, &got, 1, 1, ALL_BITS, &plain)));
    close_pair();
    environ = environment;
}

static void allow_the_usual_descriptors(void)
{
    struct rlimit limit;
    CHECK(!getrlimit(RLIMIT_NOFILE, &limit));
    limit.rlim_cur = limit.rlim_max < 1024 ? limit.rlim_max : 1024;
    CHECK(!setrlimit(RLIMIT_NOFILE, &limit));
}

CASE(thousands_of_allocations_fit_in_the_usual_descriptors)
{
    static ucp_mem_h regions[3000];
    ucp_mem_map_params_t allocate = {UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_FLAGS,
                                     .length = 4096, .flags = UCP_MEM_MAP_ALLOCATE};
    allow_the_usual_descriptors();
    open_side(&a, NULL);
    for (int i = 0; i < 3000; i++)
        OK(ucp_mem_map(a.context, &allocate, &regions[i]));
    for (int i = 0; i < 3000; i++)
        OK(ucp_mem_unmap(a.context, regions[i]));
}
