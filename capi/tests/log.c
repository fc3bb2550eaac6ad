/* The log that programs share with the library. */
#include "harness.h"

#include <signal.h>
#include <stdarg.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include <ucs/debug/log_def.h>

void ucs_fatal_error_format(const char *file, unsigned line, const char *function, const char *format, ...);

static char heard[1000];

/* Notes a line, and stops it if it is an error. */
static ucs_log_func_rc_t note(const char *file, unsigned line, const char *function, ucs_log_level_t level,
                              const ucs_log_component_config_t *component, const char *format, va_list arguments)
{
    char *end = heard + strlen(heard);

    CHECK(*file && line && *function);
    end += sprintf(end, "<%s %u>", component->name, level);
    vsnprintf(end, 200, format, arguments);
    return level == UCS_LOG_LEVEL_ERROR ? UCS_LOG_FUNC_RC_STOP : UCS_LOG_FUNC_RC_CONTINUE;
}

CASE(a_programs_lines_reach_the_log_file_before_any_context)
{
    ucs_log_component_config_t own = {UCS_LOG_LEVEL_INFO, "OWN"};

    capture_log();
    ucs_log_dispatch("src/f.c", 3, "f", UCS_LOG_LEVEL_INFO, &own, "%s %d %.1f\nnext\033[2J\n", "x", 4, 2.5);
    ucs_log_dispatch("f.c", 4, "f", UCS_LOG_LEVEL_DEBUG, &own, "too fine");
    ucs_info("too fine");
    CHECK(has_logged("] f.c:3 OWN  INFO  x 4 2.5\n") && has_logged("] f.c:3 OWN  INFO  next\\u{1b}[2J\n"));
    CHECK(!has_logged("too fine"));
    EQUAL(ucs_global_opts.log_component.log_level, UCS_LOG_LEVEL_WARN);
}

CASE(handlers_see_the_programs_lines_and_ours_until_they_are_popped)
{
    ucp_context_h context;

    capture_log();
    ucs_log_push_handler(note);
    ucs_log_push_handler(note);
    ucs_warn("%s %.1f", "passed", 2.5);
    ucs_error("stopped");
    CHECK(!strcmp(heard, "<UCX 2>passed 2.5<UCX 2>passed 2.5<UCX 1>stopped"));
    EQUAL(ucp_init(&(ucp_params_t){0}, NULL, &context), UCS_ERR_INVALID_PARAM);
    CHECK(strstr(heard, "<UCX 1>ucp_init: features must be given"));
    CHECK(has_logged("passed 2.5") && !has_logged("stopped") && !has_logged("features"));

    for (int i = 0; i < 3; i++) {
        ucs_log_pop_handler();
    }
    *heard = 0;
    EQUAL(ucp_init(&(ucp_params_t){0}, NULL, &context), UCS_ERR_INVALID_PARAM);
    CHECK(!*heard && has_logged("rucx ERROR ucp_init: features must be given"));
}

CASE(a_level_that_the_program_sets_outlasts_a_new_context)
{
    capture_log();
    EQUAL(ucs_global_opts_set_value("LOG_LEVEL", "loud"), UCS_ERR_INVALID_PARAM);
    EQUAL(ucs_global_opts_set_value("TLS", "tcp"), UCS_ERR_NO_ELEM);
    OK(ucs_global_opts_set_value("LOG_LEVEL", "DEBUG"));
    open_pair();
    EQUAL(ucs_global_opts.log_component.log_level, UCS_LOG_LEVEL_DEBUG);
    OK(finish(arrive("x", 1, 0)));
    CHECK(has_logged("rucx INFO"));
}

CASE(a_fatal_error_is_logged_and_aborts)
{
    int status;

    capture_log();
    if (fork() == 0) {
        setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
        ucs_fatal_error_format("f.c", 7, "f", "Assertion `%s' failed", "x");
        _exit(0);
    }
    CHECK(wait(&status) > 0 && WIFSIGNALED(status) && WTERMSIG(status) == SIGABRT);
    CHECK(has_logged("f.c:7 UCX  FATAL Assertion `x' failed\n"));
}
