#!/usr/bin/env python3
"""Prints C++ that compiles only if the mock's declarations agree with cuda.h and cudaTypedefs.h."""

import re
import sys
from pathlib import Path

PRELUDE = """
#define __CUDA_API_VERSION_INTERNAL
#include <cuda.h>
#include <cudaTypedefs.h>
#include <cstddef>
#include <cstdint>
#include <type_traits>
using namespace std;

// How the mock declares an argument. Any other type must be the very one that the header has.
template <size_t N> struct Number;
template <class T> struct Out;
template <class T> struct In;
struct Address;

template <class Ours, class Theirs> constexpr bool fits = is_same_v<Ours, Theirs>;
template <size_t N, class T> constexpr bool fits<Number<N>, T> = (is_integral_v<T> || is_enum_v<T>) && sizeof(T) == N;
template <class T> constexpr bool fits<Address, T> = is_pointer_v<T>;
template <class O, class T> constexpr bool fits<Out<O>, T *> = !is_const_v<T> && fits<O, T>;
template <class O, class T> constexpr bool fits<In<O>, T *> = fits<O, remove_const_t<T>>;
template <> constexpr bool fits<In<Number<4>>, const void *> = true;

template <class... Ours, class... Theirs> constexpr bool takes(CUresult (*)(Theirs...)) {
    return (fits<Ours, Theirs> && ...);
}
"""

SIZES = {"u8": 1, "u16": 2, "c_int": 4, "c_uint": 4, "u32": 4, "u64": 8, "usize": 8}
NAMES = {"c_char": "char", "c_void": "void", "f32": "float", "Text": "const char *", "Untyped": "Address"}


def argument(rust: str) -> str:
    """The C++ type that stands for the type of an argument."""
    if pointer := re.fullmatch(r"(Out|In)<(.*)>", rust):
        return f"{pointer[1]}<{argument(pointer[2])}>"
    return f"Number<{SIZES[rust]}>" if rust in SIZES else NAMES.get(rust, rust)


def field(name: str, rust: str) -> str:
    """A member with the same size and alignment."""
    if array := re.fullmatch(r"\[u8; (\d+)\]", rust):
        return f"char {name}[{array[1]}];"
    size = SIZES.get(rust.replace("Address", "usize"))
    return f"uint{8 * size}_t {name};" if size else f"{rust} {name};"


def require(condition: str) -> None:
    print(f"static_assert({condition});")


def main() -> None:
    source = Path(sys.argv[1])
    abi = (source / "abi.rs").read_text()
    api = "".join(path.read_text() for path in sorted(source.glob("api/*.rs")))
    print(PRELUDE)

    for name, value in re.findall(r"pub const (CU_\w+): \w+ = (.*);", abi):
        if name in ("CU_STREAM_LEGACY", "CU_STREAM_PER_THREAD"):
            print(f"bool same_{name} = {name} == (CUstream){value};")
        else:
            require(f"{name} == {value}")
    for name, value in re.findall(r'^    (\w+) = (\d+) c"', (source / "error.rs").read_text(), re.M):
        require(f"CUDA_ERROR_{name} == {value}")
    for name, rust in re.findall(r"pub type (CU\w+) = (\w+);", abi):
        require(f"sizeof({name}) == {SIZES[rust]}")
    for value in re.findall(r"const LAST_ATTRIBUTE: c_uint = (\d+);", api):
        require(f"CU_DEVICE_ATTRIBUTE_MAX == {value} + 1")

    for name, body in re.findall(r"pub struct (\w+) \{(.*?)\n\}", abi, re.S):
        fields = re.findall(r"pub (?:r#)?(\w+): (.*),", body)
        print(f"struct our_{name} {{ {' '.join(field(*it) for it in fields)} }};")
        require(f"sizeof(our_{name}) == sizeof({name})")
        for member, _ in fields:
            require(f"offsetof(our_{name}, {member}) == offsetof({name}, {member})")

    versions = dict(re.findall(r"\b(cu\w+) (\d+)[,;]", api))
    functions = re.findall(r'pub extern "C" fn (cu[A-Z]\w+)\((.*?)\) -> CUresult', api, re.S)
    if sorted(versions) != sorted(name for name, _ in functions):
        sys.exit("the table in lookup.rs does not list the entry points")
    for name, arguments in functions:
        theirs = f"PFN_{name.split('_')[0]}_v{versions[name]}"
        ours = ", ".join(argument(it) for it in re.findall(r"\w+: ([\w<>]+)", arguments))
        require(f"takes<{ours}>({theirs}())")
        require(f"is_same_v<{theirs}, decltype(&{name})>")

    streams = "same_CU_STREAM_LEGACY && same_CU_STREAM_PER_THREAD"
    print(f"int main() {{ return !({streams}); }}")


main()
