// How a program reports its unmaps, so that registrations can be cached. rucx patches no function
// of the C library, so it has no events of its own to give a program.
#ifndef UCM_H_
#define UCM_H_

#include <ucp/api/ucp.h>

BEGIN_C_DECLS

// What can happen to memory. Only UCM_EVENT_VM_UNMAPPED matters to rucx.
typedef enum ucm_event_type {
    UCM_EVENT_NONE = 0,
    UCM_EVENT_MMAP = 1 << 0,
    UCM_EVENT_MUNMAP = 1 << 1,
    UCM_EVENT_MREMAP = 1 << 2,
    UCM_EVENT_SHMAT = 1 << 3,
    UCM_EVENT_SHMDT = 1 << 4,
    UCM_EVENT_SBRK = 1 << 5,
    UCM_EVENT_MADVISE = 1 << 6,
    UCM_EVENT_BRK = 1 << 7,
    UCM_EVENT_VM_MAPPED = 1 << 16,
    UCM_EVENT_VM_UNMAPPED = 1 << 17,
    UCM_EVENT_MEM_TYPE_ALLOC = 1 << 20,
    UCM_EVENT_MEM_TYPE_FREE = 1 << 21
} ucm_event_type_t;

// Promises to report these events from now on.
void ucm_set_external_event(int events);

// Reports an unmap. It may be called on any thread, even from inside `free`.
void ucm_vm_munmap(void *address, size_t length);

// Both ask whether registrations are safe from going stale. Without a promise of reports they are, since
// none is cached. A promise is tested: if it is broken, the call fails and the cache is turned off.
// Any event but UCM_EVENT_VM_UNMAPPED gives UCS_ERR_UNSUPPORTED.
ucs_status_t ucm_test_events(int events);
ucs_status_t ucm_test_external_events(int events);

END_C_DECLS

#endif
