// The UCP API of UCX, as rucx implements it. The types and functions are in ucp_def.h; here are the
// macros and inline functions.
#ifndef UCP_H_
#define UCP_H_

#include <ucp/api/ucp_def.h>
#include <ucp/api/ucp_version.h>
#include <ucs/config/types.h>
#include <ucs/sys/compiler_def.h>

// The size of a name, with its terminator.
#define UCP_ENTITY_NAME_MAX 32

#define ucp_dt_make_contig(size) ((ucp_datatype_t)(size) << UCP_DATATYPE_SHIFT)
#define ucp_dt_make_iov() ((ucp_datatype_t)UCP_DATATYPE_IOV)
#define ucp_dt_make_sgl() ((ucp_datatype_t)UCP_DATATYPE_SGL)

// The address and the key of a put or get whose places are in a ucp_dt_remote_sgl_t.
#define UCP_REMOTE_ADDR_INVALID UINT64_MAX
#define UCP_RKEY_INVALID NULL

// A ucs_status_ptr_t is NULL, an error, or a request.
#define UCS_STATUS_PTR(status) ((void *)(intptr_t)(status))
#define UCS_PTR_RAW_STATUS(pointer) ((ucs_status_t)(intptr_t)(pointer))
#define UCS_PTR_IS_ERR(pointer) ((uintptr_t)(pointer) >= (uintptr_t)UCS_ERR_LAST)
#define UCS_PTR_IS_PTR(pointer) ((uintptr_t)(pointer) - 1 < (uintptr_t)UCS_ERR_LAST - 1)
#define UCS_PTR_STATUS(pointer) \
    (UCS_PTR_IS_PTR(pointer) ? UCS_INPROGRESS : UCS_PTR_RAW_STATUS(pointer))

#define UCS_STATUS_IS_ERR(status) ((status) < 0)
#define UCS_IS_LINK_ERROR(status) \
    (UCS_ERR_LAST_LINK_FAILURE <= (status) && (status) <= UCS_ERR_FIRST_LINK_FAILURE)
#define UCS_IS_ENDPOINT_ERROR(status) \
    (UCS_ERR_LAST_ENDPOINT_FAILURE <= (status) && (status) <= UCS_ERR_FIRST_ENDPOINT_FAILURE)

#define UCS_CPU_SETSIZE 1024
#define UCS_NCPUBITS (8 * sizeof(ucs_cpu_mask_t))
#define UCS_CPU_ZERO(set) ((void)__builtin_memset(set, 0, sizeof(ucs_cpu_set_t)))
#define UCS_CPU_SET(cpu, set) rucx_cpu_assign(cpu, set, 1)
#define UCS_CPU_CLR(cpu, set) rucx_cpu_assign(cpu, set, 0)

#define ucs_memory_type_for_each(type) \
    for ((type) = UCS_MEMORY_TYPE_HOST; (type) != UCS_MEMORY_TYPE_LAST; (type) = (ucs_memory_type_t)((type) + 1))

static inline void rucx_cpu_assign(size_t cpu, ucs_cpu_set_t *set, ucs_cpu_mask_t value)
{
    if (cpu < UCS_CPU_SETSIZE) {
        set->ucs_bits[cpu / UCS_NCPUBITS] &= ~UCS_BIT(cpu % UCS_NCPUBITS);
        set->ucs_bits[cpu / UCS_NCPUBITS] |= value << cpu % UCS_NCPUBITS;
    }
}

static inline int ucs_cpu_is_set(int cpu, const ucs_cpu_set_t *set)
{
    return cpu >= 0 && cpu < UCS_CPU_SETSIZE &&
           (set->ucs_bits[cpu / UCS_NCPUBITS] >> cpu % UCS_NCPUBITS & 1);
}

static inline int ucs_cpu_set_is_empty(const ucs_cpu_set_t *set)
{
    ucs_cpu_mask_t any = 0;
    size_t word;

    for (word = 0; word < ucs_static_array_size(set->ucs_bits); word++)
        any |= set->ucs_bits[word];
    return !any;
}

// Makes a context, from the environment if `config` is NULL.
static inline ucs_status_t ucp_init(const ucp_params_t *params, const ucp_config_t *config,
                                    ucp_context_h *context_p)
{
    return ucp_init_version(UCP_API_MAJOR, UCP_API_MINOR, params, config, context_p);
}

#endif
