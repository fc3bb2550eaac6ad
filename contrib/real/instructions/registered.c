/* Preloaded, it registers for membarrier while the process has one thread. Once it has more, that takes an unknown
 * time, during which each call of rucx takes a mutex. */
#include <linux/membarrier.h>
#include <sys/syscall.h>
#include <unistd.h>

__attribute__((constructor)) static void register_early(void)
{
    syscall(SYS_membarrier, MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED, 0, 0);
}
