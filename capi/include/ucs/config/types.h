// The types of settings that programs share with the library.
#ifndef UCS_CONFIG_TYPES_H
#define UCS_CONFIG_TYPES_H

#include <ucp/api/ucp_def.h>

// How much is logged, from least to most. A line of the level PRINT is always written.
typedef enum {
    UCS_LOG_LEVEL_FATAL,
    UCS_LOG_LEVEL_ERROR,
    UCS_LOG_LEVEL_WARN,
    UCS_LOG_LEVEL_DIAG,
    UCS_LOG_LEVEL_INFO,
    UCS_LOG_LEVEL_DEBUG,
    UCS_LOG_LEVEL_TRACE,
    UCS_LOG_LEVEL_TRACE_REQ,
    UCS_LOG_LEVEL_TRACE_DATA,
    UCS_LOG_LEVEL_TRACE_ASYNC,
    UCS_LOG_LEVEL_TRACE_FUNC,
    UCS_LOG_LEVEL_TRACE_POLL,
    UCS_LOG_LEVEL_LAST,
    UCS_LOG_LEVEL_PRINT
} ucs_log_level_t;

// Who logs, and how much.
typedef struct ucs_log_component_config {
    ucs_log_level_t log_level;
    char name[16];
    const char *file_filter;
} ucs_log_component_config_t;

// What `ucs_async_context_create` is asked for. The mode changes nothing.
typedef enum {
    UCS_ASYNC_MODE_SIGNAL,
    UCS_ASYNC_MODE_THREAD,
    UCS_ASYNC_MODE_THREAD_SPINLOCK = UCS_ASYNC_MODE_THREAD,
    UCS_ASYNC_MODE_THREAD_MUTEX,
    UCS_ASYNC_MODE_POLL,
    UCS_ASYNC_MODE_LAST
} ucs_async_mode_t;

// The values of switches that have more than two.
typedef enum ucs_ternary_auto_value { UCS_NO, UCS_YES, UCS_TRY, UCS_AUTO, UCS_TERNARY_LAST } ucs_ternary_auto_value_t;
typedef enum ucs_on_off_auto_value {
    UCS_CONFIG_OFF,
    UCS_CONFIG_ON,
    UCS_CONFIG_AUTO,
    UCS_CONFIG_ON_OFF_LAST
} ucs_on_off_auto_value_t;

#endif
