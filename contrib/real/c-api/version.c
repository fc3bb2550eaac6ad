/* Prints the library's version, if the headers have the same. It calls each of the three libraries. */
#include <string.h>

#include <ucp/api/ucp.h>
#include <ucs/debug/log_def.h>
#include <uct/api/uct.h>

int main(void)
{
    unsigned major, minor, release, count;
    uct_component_h *components;
    ucs_status_t status = uct_query_components(&components, &count);

    if (status != UCS_OK) {
        ucs_error("no components: %s", ucs_status_string(status));
        return 1;
    }
    uct_release_component_list(components);
    ucp_get_version(&major, &minor, &release);
    if (UCP_VERSION(major, minor) != UCP_API_VERSION || UCT_VERSION(major, minor) != UCT_API ||
        strcmp(ucp_get_version_string(), UCT_VERNO_STRING))
        return 1;
    return puts(UCT_VERNO_STRING) < 0;
}
