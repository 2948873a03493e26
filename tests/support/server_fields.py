"""Reads the request fields of each pinned model server out of the server itself."""

import ast
import re
import struct
import zipfile

_GO_STRUCT = 25  # reflect.Struct


def go_fields(binary, names):
    """Returns the JSON names of each named Go struct, from a PIE's own reflection data."""
    image = binary.read_bytes()
    table, sections = struct.unpack_from("<QQ", image, 32)
    count, _, section_count = struct.unpack_from("<HHH", image, 56)
    loads = [struct.unpack_from("<I4xQQ8xQ", image, table + 56 * n) for n in range(count)]
    pointers = {}
    for n in range(section_count):
        kind, start, size = struct.unpack_from("<4xI16xQQ", image, sections + 64 * n)
        if kind == 4:  # SHT_RELA
            rows = struct.iter_unpack("<QQQ", image[start : start + size])
            pointers |= {place: target for place, _, target in rows}

    def at(address):
        return next(
            address - v + o for k, o, v, size in loads if k == 1 and 0 <= address - v < size
        )

    def strings(address):
        """A name, and then its tag. Neither is as long as 128 bytes in a request."""
        start = at(address) + 1
        end = start + 1 + image[start]
        return image[start + 1 : end], image[end + 1 : end + 1 + image[end]]

    def fields(address):
        first, (size,) = pointers[address + 56], struct.unpack_from("<Q", image, at(address + 64))
        for field in range(first, first + 24 * size, 24):
            flags = image[at(pointers[field])]
            if flags & 2 and (tag := re.search(rb'json:"(\w+)', strings(pointers[field])[1])):
                yield tag[1].decode()
            elif flags & 8:  # Embedded.
                yield from fields(pointers[field + 8])

    # A struct's fields follow it, and it gives its name as an offset from the start of all types.
    structs = {
        struct.unpack_from("<I", image, at(place - 16))[0]: place - 56
        for place, target in pointers.items()
        if 24 <= target - place <= 40 and image[at(place - 33)] & 31 == _GO_STRUCT
    }

    def starts(name):
        text = b"%c*%b" % (len(name) + 1, name.encode())
        return [found.start() - 1 for found in re.finditer(re.escape(text), image)]

    places = {name: starts(name) for name in names}
    (base,) = set.intersection(
        *({start - offset for start in found for offset in structs} for found in places.values())
    )
    return {
        name: {field for s in found if s - base in structs for field in fields(structs[s - base])}
        for name, found in places.items()
    }


def pydantic_fields(wheel, names):
    """Returns the fields of each named class of vLLM, with those that it inherits."""
    classes = {}
    with zipfile.ZipFile(wheel) as files:
        for path in files.namelist():
            if re.fullmatch(r"vllm/(entrypoints/.*/protocol|renderers/chat_utils/types)\.py", path):
                for node in ast.parse(files.read(path)).body:
                    if isinstance(node, ast.ClassDef):
                        classes.setdefault(node.name, []).append(node)

    def fields(name):
        for node in classes.get(name, ()):
            for base in node.bases:
                yield from fields(ast.unparse(base))
            for line in node.body:
                if isinstance(line, ast.AnnAssign) and "ClassVar" not in ast.unparse(line):
                    yield line.target.id

    return {name: {field for field in fields(name) if field[0] != "_"} for name in names}
