/* The body of ucs_log_dispatch, which is variadic. The rest is in services.rs. */
#include <stdarg.h>
#include <stdio.h>

__attribute__((visibility("hidden"))) void
rucx_log_dispatch(const char *file, unsigned line, const char *function, unsigned level,
                  void *component, const char *format, ...)
{
    char text[2048];
    va_list arguments;

    (void)function, (void)level, (void)component;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    fprintf(stderr, "%s:%u: %s\n", file, line, text);
}
