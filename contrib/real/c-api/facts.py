"""Reads headers as `cc -E -dD -P` prints them, and prints a C expression for each fact of their ABI:
the value of each constant, the size of each type, and the offset, size and class of each field."""

import re
import sys
from collections.abc import Iterator

# The members of a structure or union. Each is its name, and its type's name or members.
Members = list[tuple[str, "str | Members"]]


def members(tokens: Iterator[str]) -> Members:
    """Reads from after an opening brace to its closing one."""
    found: Members = []
    words: list[str] = []
    inner: Members | None = None
    for token in tokens:
        if token == "}":
            break
        if token == "{":
            words, inner = [], members(tokens)
        elif token != ";":
            words.append(token)
        else:
            text = re.sub(r"\[.*", "", " ".join(words))
            if pointer := re.search(r"\( \* (\w+) \)", text):
                found.append((pointer[1], ""))
            else:
                kind = inner or ("" if "*" in words else text.rsplit(" ", 2)[-2:][0])
                found += [(part.split()[-1], kind) for part in text.split(",")]
            words, inner = [], None
    return found


def aggregates(code: str) -> dict[str, Members]:
    """UCX's structures and unions, by the names of their types."""
    found = {}
    for start in re.finditer(r"(typedef\s+)?(?:struct|union)\s+(\w*)\s*\{", code):
        if start[1] or start[2].startswith("uc"):
            tokens = (it[0] for it in re.compile(r"\w+|\S").finditer(code, start.end()))
            body = members(tokens)
            found[next(tokens) if start[1] else f"{start[2]}_t"] = body
    return {name: body for name, body in found.items() if re.match("uc[pstm]_", name)}


def paths(body: Members, known: dict[str, Members]) -> Iterator[str]:
    for name, kind in body:
        yield name
        inner = known.get(kind, []) if isinstance(kind, str) else kind
        yield from (f"{name}.{path}" for path in paths(inner, known))


def facts(text: str) -> Iterator[str]:
    for name, value in re.findall(r"^#define (UC[PSTM]_\w+) (.+)", text, re.M):
        if re.fullmatch(r"[\w\s()<|,]+", value) and not re.search(r"\b(?!sizeof|ucs_cpu)[a-z_]", value):
            yield name
    code = re.sub(r"^#.*", "", text, flags=re.M)
    yield from re.findall(r"\bUC[PSTM]_\w+", code)
    known = aggregates(code)
    opaque = set(re.findall(r"typedef struct \w+ (\w+);", code)) - known.keys()
    yield from (f"sizeof({name})" for name in set(re.findall(r"\buc[pstm]_\w+_[th]\b", code)) - opaque)
    for name, body in known.items():
        for path in paths(body, known):
            field = f"(({name}*)0)->{path}"
            yield from (f"offsetof({name},{path})", f"sizeof({field})", f"__builtin_classify_type({field})")


print("\n".join(sorted(set(facts(sys.stdin.read())))))
