// The log, which a program can write to, and whose lines it can take.
#ifndef UCS_LOG_DEF_H_
#define UCS_LOG_DEF_H_

#include <stdarg.h>
#include <ucs/config/global_opts.h>

// Define this first to leave the macros of the levels above it out of the program.
#ifndef UCS_MAX_LOG_LEVEL
#define UCS_MAX_LOG_LEVEL UCS_LOG_LEVEL_LAST
#endif

BEGIN_C_DECLS

// Whether the older handlers see a line too.
typedef enum { UCS_LOG_FUNC_RC_STOP, UCS_LOG_FUNC_RC_CONTINUE } ucs_log_func_rc_t;

// Takes a line, of the library or of the program. Any thread may call it.
typedef ucs_log_func_rc_t (*ucs_log_func_t)(const char *file, unsigned line, const char *function, ucs_log_level_t level, const ucs_log_component_config_t *component, const char *format, va_list arguments);

extern const char *ucs_log_level_names[];

// Shows a line to the handlers, from the newest to the default one.
void ucs_log_dispatch(const char *file, unsigned line, const char *function, ucs_log_level_t level,
                      ucs_log_component_config_t *component, const char *format, ...) UCS_F_PRINTF(6, 7);

// Writes a line to UCX_LOG_FILE, and aborts after a fatal one.
ucs_log_func_rc_t ucs_log_default_handler(const char *file, unsigned line, const char *function,
                                          ucs_log_level_t level, const ucs_log_component_config_t *component,
                                          const char *format, va_list arguments);

// Adds a handler.
void ucs_log_push_handler(ucs_log_func_t handler);

// Removes the newest handler. The default one stays.
void ucs_log_pop_handler(void);

END_C_DECLS

#define ucs_log_component_is_enabled(level, component) \
    ((level) <= UCS_MAX_LOG_LEVEL && (level) <= ((const ucs_log_component_config_t *)(component))->log_level)
#define ucs_log_component(level, component, ...)                                                             \
    do {                                                                                                     \
        if (ucs_log_component_is_enabled(level, component))                                                  \
            ucs_log_dispatch(__FILE__, __LINE__, __func__, (ucs_log_level_t)(level), component, __VA_ARGS__); \
    } while (0)

// The same for the library's own component, whose level is UCX_LOG_LEVEL.
#define ucs_log_is_enabled(level) ucs_log_component_is_enabled(level, &ucs_global_opts.log_component)
#define ucs_log(level, ...) ucs_log_component(level, &ucs_global_opts.log_component, __VA_ARGS__)
#define ucs_error(...) ucs_log(UCS_LOG_LEVEL_ERROR, __VA_ARGS__)
#define ucs_warn(...) ucs_log(UCS_LOG_LEVEL_WARN, __VA_ARGS__)
#define ucs_diag(...) ucs_log(UCS_LOG_LEVEL_DIAG, __VA_ARGS__)
#define ucs_info(...) ucs_log(UCS_LOG_LEVEL_INFO, __VA_ARGS__)
#define ucs_debug(...) ucs_log(UCS_LOG_LEVEL_DEBUG, __VA_ARGS__)
#define ucs_trace(...) ucs_log(UCS_LOG_LEVEL_TRACE, __VA_ARGS__)

#endif
