/* Gives each line NAME=VALUE of its input to ucp_config_modify, and prints the status before it. */
#include <stdio.h>
#include <string.h>
#include <ucp/api/ucp.h>

int main(void)
{
    char line[512];
    ucp_config_t *config;

    if (ucp_config_read("MPI", NULL, &config) != UCS_OK) {
        return 1;
    }
    ucp_config_print(config, stdout, "", UCS_CONFIG_PRINT_CONFIG);
    while (fgets(line, sizeof(line), stdin)) {
        char *value = strchr(line, '=') + 1;

        value[-1] = value[strcspn(value, "\n")] = '\0';
        printf("%d %s=%s\n", ucp_config_modify(config, line, value), line, value);
    }
    ucp_config_release(config);
    return 0;
}
