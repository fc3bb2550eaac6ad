/* The mock GPU driver, as a program of the CUDA driver API uses it. */
#include "../harness.h"

/* Opens the driver, and makes the primary context of device 0 current. */
void load_driver(void);
/* Whether the process has the driver mapped. */
int has_driver(void);
/* One of the mock's counts, such as the calls of a function. */
long long driver_count(const char *name);
void driver_faults(const char *faults);

/* A copy of `bytes` in memory of that type. The driver is loaded if need be. */
char *placed(ucs_memory_type_t type, const void *bytes, size_t length);
void release(ucs_memory_type_t type, void *buffer);
/* Whether memory of that type holds `bytes`. */
int holds(ucs_memory_type_t type, const void *buffer, const void *bytes, size_t length);

/* Memory of `b`, with the key that `a` has to it. */
struct region {
    ucp_mem_h memh;
    ucp_rkey_h key;
    ucp_mem_attr_t attr;
    uint64_t address;
};

/* Maps the bytes at `address`, or with NULL allocates them. */
struct region expose(void *address, size_t length, ucs_memory_type_t stated);
void withdraw(struct region region);

#define HOST UCS_MEMORY_TYPE_HOST
#define CUDA UCS_MEMORY_TYPE_CUDA
#define MANAGED UCS_MEMORY_TYPE_CUDA_MANAGED
#define UNKNOWN UCS_MEMORY_TYPE_UNKNOWN
