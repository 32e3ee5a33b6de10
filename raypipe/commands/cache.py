"""`raypipe cache`: what the cache holds, and clearing it."""

from rich.filesize import decimal

from raypipe.console.summaries import align_columns
from raypipe.io.cache_contents import CONTENTS_BY_FOLDER, FORMER_FOLDERS, CacheEntry, clear_cache, list_cache
from raypipe.io.storage import cache_root


def describe_cache() -> str:
    """Return a table with the size of each folder of the cache."""
    entries = list_cache()
    if not entries:
        return f"The cache in {cache_root()} is empty."
    table = [["folder", "entries", "size"]]
    meanings = ["content"]
    for folder, meaning in (CONTENTS_BY_FOLDER | FORMER_FOLDERS).items():
        in_folder = [entry for entry in entries if entry.path.parent.name == folder]
        if in_folder:
            table.append([folder, f"{len(in_folder):,}", _format_size(in_folder)])
            meanings.append(meaning)
    lines = [f"{line}  {meaning}" for line, meaning in zip(align_columns(table), meanings, strict=True)]
    lines.append(f"The cache in {cache_root()} holds {_format_size(entries)}. `raypipe cache --clear` removes it.")
    return "\n".join(lines)


def clear_and_describe() -> str:
    """Clear the cache, and return what was removed and what had to stay."""
    removed, kept = clear_cache()
    text = f"Removed {_format_size(removed)} from {cache_root()}."
    if kept:
        text += f" Kept {_format_size(kept)} that a running process may need. Clear it again when that has ended."
    return text


def _format_size(entries: list[CacheEntry]) -> str:
    return decimal(sum(entry.size_bytes for entry in entries))
