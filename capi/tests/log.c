/* The log that programs share with the library. */
#include "harness.h"

#include <signal.h>
#include <stdarg.h>
#include <sys/resource.h>
#include <sys/wait.h>

/* No header declares all of these, so the cases bind them by their names. */
struct component {
    unsigned level;
    char name[16];
    const char *file_filter;
};
typedef int handler_t(const char *, unsigned, const char *, unsigned, const struct component *, const char *, va_list);
extern struct component global __asm__("ucs_global_opts");
void dispatch(const char *, unsigned, const char *, unsigned, struct component *, const char *, ...)
    __asm__("ucs_log_dispatch");
void fatal(const char *, unsigned, const char *, const char *, ...) __asm__("ucs_fatal_error_format");
void push_handler(handler_t *) __asm__("ucs_log_push_handler");
void pop_handler(void) __asm__("ucs_log_pop_handler");
ucs_status_t set_option(const char *, const char *) __asm__("ucs_global_opts_set_value");

enum { ERROR = 1, WARN = 2, INFO = 4, DEBUG = 5 };
static char heard[1000];

/* Notes a line, and stops it if it is an error. */
static int note(const char *file, unsigned line, const char *function, unsigned level,
                const struct component *component, const char *format, va_list arguments)
{
    char *end = heard + strlen(heard);

    CHECK(*file && line && *function);
    end += sprintf(end, "<%s %u>", component->name, level);
    vsnprintf(end, 200, format, arguments);
    return level != ERROR;
}

CASE(a_programs_lines_reach_the_log_file_before_any_context)
{
    struct component own = {INFO, "OWN"};

    capture_log();
    dispatch("src/f.c", 3, "f", INFO, &own, "%s %d %.1f\nnext\033[2J\n", "x", 4, 2.5);
    dispatch("f.c", 4, "f", DEBUG, &own, "too fine");
    dispatch("f.c", 5, "f", INFO, &global, "too fine");
    CHECK(has_logged("] f.c:3 OWN  INFO  x 4 2.5\n") && has_logged("] f.c:3 OWN  INFO  next\\u{1b}[2J\n"));
    CHECK(!has_logged("too fine"));
    EQUAL(global.level, WARN);
}

CASE(handlers_see_the_programs_lines_and_ours_until_they_are_popped)
{
    ucp_context_h context;

    capture_log();
    push_handler(note);
    push_handler(note);
    dispatch("f.c", 3, "f", WARN, &global, "%s %.1f", "passed", 2.5);
    dispatch("f.c", 3, "f", ERROR, &global, "stopped");
    CHECK(!strcmp(heard, "<UCX 2>passed 2.5<UCX 2>passed 2.5<UCX 1>stopped"));
    EQUAL(ucp_init(&(ucp_params_t){0}, NULL, &context), UCS_ERR_INVALID_PARAM);
    CHECK(strstr(heard, "<UCX 1>ucp_init: features must be given"));
    CHECK(has_logged("passed 2.5") && !has_logged("stopped") && !has_logged("features"));

    for (int i = 0; i < 3; i++) {
        pop_handler();
    }
    *heard = 0;
    EQUAL(ucp_init(&(ucp_params_t){0}, NULL, &context), UCS_ERR_INVALID_PARAM);
    CHECK(!*heard && has_logged("rucx ERROR ucp_init: features must be given"));
}

CASE(a_level_that_the_program_sets_outlasts_a_new_context)
{
    capture_log();
    EQUAL(set_option("LOG_LEVEL", "loud"), UCS_ERR_INVALID_PARAM);
    EQUAL(set_option("TLS", "tcp"), UCS_ERR_NO_ELEM);
    OK(set_option("LOG_LEVEL", "DEBUG"));
    open_pair();
    EQUAL(global.level, DEBUG);
    OK(finish(arrive("x", 1, 0)));
    CHECK(has_logged("rucx INFO"));
}

CASE(a_fatal_error_is_logged_and_aborts)
{
    int status;

    capture_log();
    if (fork() == 0) {
        setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
        fatal("f.c", 7, "f", "Assertion `%s' failed", "x");
        _exit(0);
    }
    CHECK(wait(&status) > 0 && WIFSIGNALED(status) && WTERMSIG(status) == SIGABRT);
    CHECK(has_logged("f.c:7 UCX  FATAL Assertion `x' failed\n"));
}
