/* Checks OpenSHMEM on any number of ranks from 2 up. Usage: shmem [pointer] [threads] */
#include <pthread.h>
#include <shmem.h>

#include "expect.h"

enum { COUNT = 100000, ADDS = 20 };

/* Static data is symmetric too, though it cannot be shared like the heap. */
static long counter, flag, lock, guarded;

static void *add(void *word)
{
    for (int i = 0; i < ADDS; i++)
        shmem_long_atomic_fetch_add(word, 1, 0);
    return NULL;
}

int main(int argc, char **argv)
{
    int pointer = argc > 1 && !strcmp(argv[1], "pointer"), threads = !strcmp(argv[argc - 1], "threads");
    int wanted = threads ? SHMEM_THREAD_MULTIPLE : SHMEM_THREAD_SINGLE, provided;
    static long own[COUNT];
    pthread_t helper;

    EXPECT(shmem_init_thread(wanted, &provided) == 0 && provided >= wanted);
    rank = shmem_my_pe();
    size = shmem_n_pes();
    int next = (rank + 1) % size, previous = (rank + size - 1) % size;
    long *heap = shmem_calloc(COUNT + 1, sizeof *heap), *word = heap + COUNT;
    shmem_barrier_all();

    for (int i = 0; i < COUNT; i++)
        own[i] = i * size + rank;
    shmem_long_put(heap, own, COUNT, next);
    shmem_fence();
    shmem_long_p(&flag, 1, next);
    shmem_long_wait_until(&flag, SHMEM_CMP_EQ, 1);
    for (int i = COUNT; i--;)
        EXPECT(heap[i] == i * size + previous);
    shmem_barrier_all();

    memset(own, 0, sizeof own);
    shmem_long_get_nbi(own, heap, COUNT, next);
    shmem_quiet();
    for (int i = COUNT; i--;)
        EXPECT(own[i] == i * size + rank);
    if (pointer)
        EXPECT(shmem_ptr(heap, next) && *(long *)shmem_ptr(heap, next) == rank);

    EXPECT(!threads || !pthread_create(&helper, NULL, add, word));
    add(word);
    add(&counter);
    EXPECT(!threads || !pthread_join(helper, NULL));
    shmem_set_lock(&lock);
    shmem_long_p(&guarded, shmem_long_g(&guarded, 1) + 1, 1);
    shmem_quiet();
    shmem_clear_lock(&lock);
    shmem_barrier_all();
    EXPECT(shmem_long_g(word, 0) == size * ADDS * (1 + threads) && shmem_long_g(&counter, 0) == size * ADDS);
    EXPECT(shmem_long_g(&guarded, 1) == size);

    expect_only_rucx();
    shmem_free(heap);
    shmem_finalize();
    if (rank == 0)
        printf("checks passed on %d ranks\n", size);
    return 0;
}
