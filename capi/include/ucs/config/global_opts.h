// The settings of the whole process. In rucx those are the log's.
#ifndef UCS_CONFIG_H_
#define UCS_CONFIG_H_

#include <ucp/api/ucp.h>

BEGIN_C_DECLS

typedef struct {
    ucs_log_component_config_t log_component;
    char reserved[416];
} ucs_global_opts_t;

extern ucs_global_opts_t ucs_global_opts;

// Sets LOG_LEVEL or LOG_FILE. Any other name gives UCS_ERR_NO_ELEM.
ucs_status_t ucs_global_opts_set_value(const char *name, const char *value);

END_C_DECLS

#endif
