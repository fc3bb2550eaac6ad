/* The bodies of the variadic functions of the log. The rest is in log.rs. */
#define _GNU_SOURCE
#include <stdarg.h>
#include <stdio.h>

#define HIDDEN __attribute__((visibility("hidden")))

/* What a handler returns. */
enum { STOP, CONTINUE };

typedef int handler_t(const char *file, unsigned line, const char *function, unsigned level,
                      const void *component, const char *format, va_list arguments);

handler_t ucs_log_default_handler;
__attribute__((noreturn)) void ucs_fatal_error_message(const char *file, unsigned line,
                                                       const char *function, const char *text);

/* The handlers that have been pushed, oldest first, and then NULL. log.rs changes them. */
HIDDEN handler_t *_Atomic rucx_log_handlers[32];

static int offer(const char *file, unsigned line, const char *function, unsigned level,
                 const void *component, const char *format, va_list arguments)
{
    int verdict = CONTINUE;

    for (int at = sizeof rucx_log_handlers / sizeof *rucx_log_handlers; at-- && verdict == CONTINUE;) {
        handler_t *handler = rucx_log_handlers[at];
        va_list copy;

        va_copy(copy, arguments);
        verdict = handler ? handler(file, line, function, level, component, format, copy) : CONTINUE;
        va_end(copy);
    }
    return verdict;
}

/* Shows a line to the handlers, newest first, and says whether one of them stopped it. */
HIDDEN _Bool rucx_log_offer(const char *file, unsigned line, const char *function, unsigned level,
                            const void *component, const char *format, ...)
{
    va_list arguments;
    int verdict;

    va_start(arguments, format);
    verdict = offer(file, line, function, level, component, format, arguments);
    va_end(arguments);
    return verdict != CONTINUE;
}

HIDDEN void rucx_log_dispatch(const char *file, unsigned line, const char *function, unsigned level,
                              const void *component, const char *format, ...)
{
    va_list arguments;

    va_start(arguments, format);
    if (offer(file, line, function, level, component, format, arguments) == CONTINUE) {
        ucs_log_default_handler(file, line, function, level, component, format, arguments);
    }
    va_end(arguments);
}

HIDDEN void rucx_fatal_error_format(const char *file, unsigned line, const char *function,
                                    const char *format, ...)
{
    va_list arguments;
    char *text;
    int length;

    va_start(arguments, format);
    length = vasprintf(&text, format, arguments);
    va_end(arguments);
    ucs_fatal_error_message(file, line, function, length < 0 ? format : text);
}
