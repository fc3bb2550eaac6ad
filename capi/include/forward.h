// In rucx, one header has the whole API.
#include <ucp/api/ucp.h>
