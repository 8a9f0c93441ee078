"""Which files of a folder, an S3 prefix or an archive are input, judged by their names."""

import glob
import posixpath
import re
import shlex
from collections.abc import Collection, Iterable, Iterator
from fnmatch import fnmatchcase

from mapmill.spec.errors import UsageError
from mapmill.spec.formats import FUNCTION, PATHS

# Formats that take a file whole, for which a README is as good a file as any.
WHOLE_FILE_FORMATS = ("files", "bytes", PATHS, FUNCTION)

# The names of a glob, from its first wildcard on.
Pattern = tuple[str, ...]

_HIDDEN = re.compile(r"(?:^|/)(?:\.(?!\.?(?:/|$))|_(?![^/]*=[^/]*/))")
_PACKED = r"(?:\.(?:gz|gzip|bz2|xz|zst|zstd|deflate))?"
# Archives count, since they may hold records.
_RECORD_FILE = re.compile(
    rf"\.(?:jsonl|ndjson|csv|tsv|parquet|arrows?|feather|pairs|tar){_PACKED}$"
    r"|\.(?:zip|tgz|tbz2?|txz|tzst)$",
    re.I,
)
# JSON holds records, unless it stands beside record files or has a name that tools give metadata.
_JSON_FILE = re.compile(rf"\.json{_PACKED}$", re.I)
_JSON_METADATA = re.compile(
    r"(?:^|/)(?:dataset_(?:infos?|dict)|dataset-metadata|datapackage|croissant|state|manifest"
    r"|meta(?:data)?|schema)\.json$",
    re.I,
)
# Text, logs (rotated ones too), and the parts that Hadoop, Hive and Spark write.
_OTHER_DATA = re.compile(
    rf"(?:\.txt|\.log(?:[.-][\d_-]+)?){_PACKED}$"
    r"|^(?:part-(?:[mr]-)?\d{5}|mr-out-\d|\d{6}_\d)",
    re.I,
)
_DOCUMENT = re.compile(
    r"(?:read_?me|licen[cs]e|copying|notice|change(?:s|log)|authors|citation|requirements"
    r"|(?:check|md5|sha\d*)sums?)(?:[._-].*)?\.txt",
    re.I,
)
_TABLE_MARKER = re.compile(
    r"(?:^|(?<=/))(?:(?P<Delta>_delta_log/)|(?P<Hudi>\.hoodie(?:/|_partition_metadata))"
    r"|(?P<Iceberg>metadata/(?:v\d+|\d+-[0-9a-f-]{36})(?:\.gz)?\.metadata\.json))"
)
_NAMED_FILES = 5


def is_hidden(path: str) -> bool:
    """Whether a name in this relative path begins with `.` or `_`, as markers and checksums do.

    A partition folder such as `_day=1/` is data. Give a folder with a slash at its end.
    """
    return bool(_HIDDEN.search(path))


def split_glob(pattern: str) -> tuple[str, Pattern]:
    """The folder before the first wildcard, with its slash, and the names that follow."""
    start = pattern.rfind("/", 0, len(re.split(r"[*?\[]", pattern)[0])) + 1
    return pattern[:start], tuple(filter(None, pattern[start:].split("/")))


def wildcard_matches(pattern: str, name: str) -> bool:
    """One name of a glob against one of a path. Only a pattern that begins as a hidden name does
    matches one. Give a folder with a slash at its end."""
    visible = not is_hidden(name) or pattern[0] == name[0]
    return visible and fnmatchcase(name.rstrip("/"), pattern)


def table_markers_above(folder: str) -> Iterator[str]:
    """The folders that would hold a table's log if this one were a partition of that table."""
    root = folder = folder.rstrip("/")
    while "=" in posixpath.basename(root):
        root = posixpath.dirname(root)
    if root != folder:
        yield posixpath.join(root, "_delta_log/")
    if posixpath.basename(root) == "data":
        yield posixpath.join(posixpath.dirname(root), "metadata/")


def refuse_tables(input_name: str, chosen: Collection[str], seen: Iterable[str]) -> None:
    """Raise if a chosen file belongs to a table whose log is among the paths seen."""
    markers = filter(None, map(_TABLE_MARKER.search, seen))
    for root, kind in {(marker.string[: marker.start()], marker.lastgroup) for marker in markers}:
        inside = (path.removeprefix(root) for path in chosen if path.startswith(root))
        if any(not is_hidden(path) and not path.startswith("metadata/") for path in inside):
            raise UsageError(
                f"input {input_name} is or holds part of a table in the {kind} format, whose "
                "files still hold rows that have been deleted or replaced: export the table to "
                "Parquet, or name each of its current files"
            )


def is_json(path: str) -> bool:
    return bool(_JSON_FILE.search(path))


def looks_like_data(path: str) -> bool:
    name = path.rpartition("/")[2]
    is_other_data = _OTHER_DATA.search(name) and not _DOCUMENT.fullmatch(name)
    return bool(is_other_data or _RECORD_FILE.search(name))


def mixed_folder_problem(folder: str, paths: Iterable[str], is_archive: bool = False) -> str | None:
    """Why these files cannot be read together: some hold records, and others are not data."""
    endings, strays, texts = set(), [], set()
    for path in paths:
        if found := _RECORD_FILE.search(path):
            endings.add(found[0])
        elif not looks_like_data(path):
            strays.append(path)
        else:
            texts.add(posixpath.splitext(path)[1] or "[0-9]")  # As in part-00000.
    if not endings and any(map(is_json, strays)):
        records = {path for path in strays if is_json(path) and not _JSON_METADATA.search(path)}
        endings = {path[path.lower().rindex(".json") :] for path in records} or texts
        strays = [path for path in strays if path not in records]
    if not (endings and strays):
        return None
    named = ", ".join(sorted(strays)[:_NAMED_FILES])
    if len(strays) > _NAMED_FILES:
        named += f" and {len(strays) - _NAMED_FILES:,} more"
    root = "DIR" if is_archive else folder.rstrip("/")
    if strays[0].startswith(f"{root}/"):  # Its brackets are part of its name.
        root = glob.escape(root)
    globs = " ".join(shlex.quote(f"{root}/**/*{end}") for end in sorted(endings))
    first = "unpack it into a folder DIR, and " if is_archive else ""
    return (
        f"input {folder} mixes record files with files that do not look like data ({named}): "
        f"{first}choose the files to read with a glob, such as {globs}"
    )
