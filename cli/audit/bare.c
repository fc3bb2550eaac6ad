/* What a C library would have provided. */
#include "audit.h"

#include <errno.h>
#include <fcntl.h>

long kernel(long call, long first, long second, long third, long fourth)
{
#if defined(__x86_64__)
    register long r10 __asm__("r10") = fourth;
    __asm__ volatile("syscall" : "+a"(call) : "D"(first), "S"(second), "d"(third), "r"(r10) : "rcx", "r11", "memory");
    return call;
#elif defined(__aarch64__)
    register long x8 __asm__("x8") = call, x0 __asm__("x0") = first, x1 __asm__("x1") = second;
    register long x2 __asm__("x2") = third, x3 __asm__("x3") = fourth;
    __asm__ volatile("svc 0" : "+r"(x0) : "r"(x8), "r"(x1), "r"(x2), "r"(x3) : "memory");
    return x0;
#else
    /* There `rucx run` preloads instead. */
    return -ENOSYS;
#endif
}

const char *after(const char *text, const char *start)
{
    while (*start)
        if (*text++ != *start++)
            return NULL;
    return text;
}

const char *after_last(const char *text, const char *part)
{
    const char *last = NULL;

    for (; *text; text++)
        last = after(text, part) ?: last;
    return last;
}

size_t length(const char *text)
{
    size_t count = 0;

    while (text[count])
        count++;
    return count;
}

char *append(char *to, const char *text)
{
    while ((*to = *text++))
        to++;
    return to;
}

size_t entries(char *const *list)
{
    size_t count = 0;

    while (list && list[count])
        count++;
    return count;
}

char **join(char **to, char *const *ours, char *const *theirs)
{
    while (*ours)
        *to++ = *ours++;
    while (theirs && *theirs)
        *to++ = *theirs++;
    *to++ = NULL;
    return to;
}

char *entry(char *const *list, const char *start)
{
    for (; list && *list; list++)
        if (after(*list, start))
            return *list;
    return NULL;
}

ElfW(Addr) dynamic(const struct link_map *object, ElfW(Sxword) tag)
{
    for (const ElfW(Dyn) *item = object->l_ld; item && item->d_tag != DT_NULL; item++)
        if (item->d_tag == tag)
            return item->d_un.d_ptr;
    return 0;
}

/* From the file, since nothing public says where the headers are mapped. */
bool segment(const struct link_map *object, ElfW(Word) type, const void *address, ElfW(Phdr) *found)
{
    long file = kernel(SYS_openat, AT_FDCWD, (long)object->l_name, O_RDONLY | O_CLOEXEC, 0);
    ElfW(Ehdr) header;
    bool is_found = false;

    if (file < 0)
        return false;
    if (kernel(SYS_pread64, file, (long)&header, sizeof header, 0) == sizeof header)
        for (size_t i = 0; i < header.e_phnum && !is_found; i++)
            is_found = kernel(SYS_pread64, file, (long)found, sizeof *found, header.e_phoff + i * sizeof *found) == sizeof *found &&
                       found->p_type == type &&
                       (!address || (ElfW(Addr))address - object->l_addr - found->p_vaddr < found->p_memsz);
    kernel(SYS_close, file, 0, 0, 0);
    return is_found;
}
