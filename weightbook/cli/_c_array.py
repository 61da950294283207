"""A file's bytes as source code, for a microcontroller that has no file system."""

import pathlib
import re

from weightbook._base import files

_BYTES_PER_LINE = 16


def write(model_path: str, path: str) -> None:
    """The source is both C and C++. Its array is named after the file."""
    with files.readable(model_path) as local:
        data = pathlib.Path(local).read_bytes()
    name = "g_" + re.sub(r"\W", "_", pathlib.PurePath(path).stem, flags=re.ASCII)
    rows = (data[i : i + _BYTES_PER_LINE] for i in range(0, len(data), _BYTES_PER_LINE))
    lines = [
        "#include <stdalign.h>",
        "",
        f"extern const unsigned char {name}[];",
        f"extern const unsigned int {name}_len;",
        "",
        f"const unsigned int {name}_len = {len(data)};",
        f"alignas(16) const unsigned char {name}[] = {{",
        *(f"  0x{row.hex(',').replace(',', ', 0x')}," for row in rows),
        "};\n",
    ]
    files.write_bytes(path, "\n".join(lines).encode())
