/* What libucs and libucm do in a way of their own. contrib/real/ucc.sh compares the rest with UCX. */
#include "harness.h"

#include <dlfcn.h>
#include <sys/syscall.h>

#include <ucm/api/ucm.h>

/* A function that no header of ours declares, as one that takes these arguments and gives a status. */
#define CALL(name, ...) ((ucs_status_t (*)(__VA_ARGS__))dlsym(RTLD_DEFAULT, name))

static void (*report_unmap)(void *, size_t);

/* The hook of a program that reports its unmaps. */
int munmap(void *address, size_t length)
{
    if (report_unmap) {
        report_unmap(address, length);
    }
    return syscall(SYS_munmap, address, length);
}

CASE(a_promise_to_report_unmaps_is_put_to_the_test)
{
    capture_log();
    OK(ucm_test_events(UCM_EVENT_VM_UNMAPPED));
    EQUAL(ucm_test_events(UCM_EVENT_VM_MAPPED), UCS_ERR_UNSUPPORTED);

    report_unmap = ucm_vm_munmap;
    ucm_set_external_event(UCM_EVENT_VM_UNMAPPED);
    OK(ucm_test_external_events(UCM_EVENT_VM_UNMAPPED));

    report_unmap = NULL;
    EQUAL(ucm_test_external_events(UCM_EVENT_VM_UNMAPPED), UCS_ERR_UNSUPPORTED);
    CHECK(has_logged("registrations are no longer cached"));
    OK(ucm_test_events(UCM_EVENT_VM_UNMAPPED));
}

CASE(the_profiler_cannot_be_turned_on)
{
    void *context;

    capture_log();
    OK(CALL("ucs_profile_init", unsigned, const char *, size_t, void **)(0, "file", 4096, &context));
    EQUAL(CALL("ucs_profile_init", unsigned, const char *, size_t, void **)(1, "file", 4096, &context), UCS_ERR_UNSUPPORTED);
    CHECK(has_logged("does not support UCX's profiler"));
}

CASE(a_size_that_overflows_is_refused_and_a_number_that_is_cut_is_reported)
{
    size_t size;
    unsigned count;

    capture_log();
    OK(CALL("ucs_str_to_memunits", const char *, size_t *)("3GB", &size));
    EQUAL(size, 3ull << 30);
    EQUAL(CALL("ucs_str_to_memunits", const char *, size_t *)("99999999T", &size), UCS_ERR_INVALID_PARAM);
    EQUAL(CALL("ucs_config_sscanf_uint", const char *, unsigned *, void *)(" 8\r", &count, NULL), 1);
    CHECK(count == 8 && !has_logged("taken as"));
    EQUAL(CALL("ucs_config_sscanf_uint", const char *, unsigned *, void *)("4k", &count, NULL), 1);
    CHECK(count == 4 && has_logged("`4k` in a setting of the program is taken as 4"));
}

CASE(the_processes_of_a_host_share_its_id)
{
    uint64_t (*id)(void) = dlsym(RTLD_DEFAULT, "ucs_get_system_id"), theirs = 0;
    int ends[2];

    CHECK(pipe(ends) == 0);
    if (fork() == 0) {
        _exit(write(ends[1], &(uint64_t){id()}, 8) != 8);
    }
    CHECK(read(ends[0], &theirs, 8) == 8 && theirs == id() && theirs != 0);
}
