// In rucx, ucp.h has what this header of UCX declares.
#include <ucp/api/ucp.h>
