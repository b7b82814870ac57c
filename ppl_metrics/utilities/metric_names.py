"""Sanitize metric keys for loggers. A key may end in a group name, which is arbitrary user data."""

import re
import sys
import zlib


def sanitize_key(key: str, encoding: str = "utf-8") -> str:
    r"""Escape the characters of `key` that would crash a logger or Lightning's results table.

    >>> sanitize_key("val_ppl/C++")
    'val_ppl/C++'
    >>> sanitize_key("val_ppl/two\nlines")
    'val_ppl/two_lines.cfa8c8df'
    """
    printable = "".join(character if character.isprintable() else "_" for character in key)
    safe = printable.encode(encoding, errors="backslashreplace").decode(encoding)
    safe = re.sub(r"\[(\s*)/", r"(\1/", safe)  # Rich parses "[/b]" as a closing tag, and raises
    return key if safe == key else append_checksum(safe, key)


def sanitize_mlflow_key(key: str, prefix: str = "", slash_count: int = 0) -> str:
    """Restrict `key` to MLflow's character set. Its file store also cannot hold both `a` and `a/b`.

    The first `slash_count` slashes after `prefix` belong to the key format, and the next one starts the group name.

    >>> sanitize_mlflow_key("val_ppl/wiki")
    'val_ppl.wiki'
    >>> sanitize_mlflow_key("val/ppl/wiki", slash_count=1)
    'val/ppl.wiki'
    """
    *sections, tail = key.removeprefix(prefix).split("/", slash_count)
    metric, slash, name = tail.partition("/")
    stem = _restrict_to_pattern(prefix, pattern=r"([\w-]+/)*[\w-]*") + "/".join([*sections, metric])
    if not slash:
        return stem
    return stem + "." + _restrict_to_pattern(name, pattern=r"[\w-]+")


def sanitize_directory_name(name: str) -> str:
    """Restrict `name` to one short path component that is valid on every file system.

    >>> sanitize_directory_name("../web")
    '___web.e04c0aab'
    """
    encoding = sys.getfilesystemencoding()
    safe = re.sub(r"[^\w+-]", "_", name.encode(encoding, errors="replace").decode(encoding))[:40]
    safe = safe.replace("tfevents", "tf_events")  # TensorBoard reads any path with this substring as an event file
    return name if safe == name else append_checksum(safe, name)


def truncate_name(name: str, length: int) -> str:
    return name if len(name) <= length else append_checksum(name[:length], name)


def _restrict_to_pattern(text: str, pattern: str) -> str:
    if re.fullmatch(pattern, text, re.ASCII) and len(text) <= 80:
        return text
    return append_checksum(re.sub(r"[^A-Za-z0-9_-]", "_", text)[:80], text)


def append_checksum(sanitized: str, original: str) -> str:
    """Append a checksum of `original`, so that two sanitized names do not collide."""
    return f"{sanitized}.{zlib.crc32(original.encode(errors='surrogatepass')):08x}"
