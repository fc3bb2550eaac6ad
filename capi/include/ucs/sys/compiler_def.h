// Helpers that programs get along with UCX's headers, and use.
#ifndef UCS_COMPILER_DEF_H
#define UCS_COMPILER_DEF_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
#define BEGIN_C_DECLS extern "C" {
#define END_C_DECLS }
#else
#define BEGIN_C_DECLS
#define END_C_DECLS
#endif

#define UCS_F_ALWAYS_INLINE inline __attribute__((always_inline))
#define UCS_F_MAYBE_UNUSED __attribute__((unused))
#define UCS_F_NOINLINE __attribute__((noinline))
#define UCS_F_NORETURN __attribute__((noreturn))
#define UCS_F_PRINTF(format_at, arguments_at) __attribute__((format(printf, format_at, arguments_at)))
#define UCS_S_PACKED __attribute__((packed))
#define UCS_V_ALIGNED(bytes) __attribute__((aligned(bytes)))
#define UCS_V_UNUSED __attribute__((unused))

#define UCS_BIT(index) (1ul << (index))
#define UCS_BIT_GET(bits, index) (((bits) & UCS_BIT(index)) != 0)
#define UCS_MASK(count) ((count) < 64 ? UCS_BIT((count) & 63) - 1 : ~0ul)
#define UCS_PTR_BYTE_OFFSET(pointer, offset) ((void *)((intptr_t)(pointer) + (intptr_t)(offset)))
#define UCS_PTR_BYTE_DIFF(start, end) ((ptrdiff_t)((uintptr_t)(end) - (uintptr_t)(start)))
#define UCS_STATIC_ASSERT(condition) (void)sizeof(char[(condition) ? 1 : -1]);

#define ucs_likely(condition) __builtin_expect(condition, 1)
#define ucs_unlikely(condition) __builtin_expect(condition, 0)
#define ucs_typeof(thing) __typeof__(thing)
#define ucs_static_array_size(array) (sizeof(array) / sizeof *(array))
#define ucs_field_sizeof(type, member) sizeof(((type *)0)->member)
#define ucs_offsetof(type, member) offsetof(type, member)
#define ucs_container_of(pointer, type, member) ((type *)((char *)(pointer) - offsetof(type, member)))

#endif
