"""Matches a `paths` group, in the same way as generic-device-plugin.

Each entry's glob is expanded into a sorted list of files. The first device gets the first file of every list, the
second device the second, and so on. An entry with a `limit` above 1 lets its list be repeated that many times.
"""

import itertools
import posixpath
from collections.abc import Collection, Sequence

from devledger.api import limits
from devledger.devices import globs
from devledger.sources.host import Host
from devledger.sources.paths.describe import MatchedFile, describe_files
from devledger.sources.paths.mixes import report_mixed_devices
from devledger.sources.source import Group, Match, ScanContext, Source, make_printable

# This is higher than the limit on matches, since a wide glob on the way, as in /dev/*/by-id, may lead to few of them.
_MAX_DIRECTORIES_SEARCHED = 8 * limits.GLOB_MATCHES


class Paths(Source):
    name = "paths"

    def match(self, scan: ScanContext, group: Group) -> list[Match]:
        file_lists = []
        lacks_required_file = False
        for position, path_spec in enumerate(group.spec.paths):
            # Every entry is expanded even if an earlier one is missing, so that all problems are reported.
            files = _find_files(scan, group, position)
            if files:
                file_lists.append(files)
            elif not path_spec.optional:
                lacks_required_file = True
        if lacks_required_file or not file_lists:
            return []

        main_position = _choose_main_list(file_lists)
        for position, files in enumerate(file_lists):
            if position != main_position and files[0].spec.limit == 1:
                report_mixed_devices(scan, group, file_lists[main_position], files)

        longest_length = max(len(files) for files in file_lists)
        shortest_repeated_length = min(len(files) * files[0].spec.limit for files in file_lists)
        device_count = min(longest_length, shortest_repeated_length)
        repeated_lists = [itertools.cycle(files) for files in file_lists]
        files_by_device = itertools.islice(zip(*repeated_lists, strict=False), device_count)
        return scan.remember_each(describe_files, [(files, main_position) for files in files_by_device])

    def match_new_files(self, scan: ScanContext, group: Group, paths: Collection[str]) -> list[Match] | None:
        if len(group.spec.paths) > 1:
            return None  # A new file may shift all the pairs.
        directory, name_glob = posixpath.split(globs.normalise_path(group.spec.paths[0].path))
        if globs.is_glob(directory):
            return None  # A new file may be a directory that leads to more matches.
        name_pattern = globs.compile_glob(name_glob)
        matches = []
        for path in paths:
            if posixpath.dirname(path) != directory or not name_pattern.fullmatch(posixpath.basename(path)):
                continue
            # These are the same calls as in `match`, so the scan that follows finds them in the memo.
            if file := scan.remember(_resolve_file, group, 0, path):
                matches.append(scan.remember(describe_files, (file,), 0))
        return matches


def _choose_main_list(file_lists: Sequence[Sequence[MatchedFile]]) -> int:
    """Returns the position of the list whose files name the devices. A list that is repeated cannot do that."""
    unrepeatable = [position for position, files in enumerate(file_lists) if files[0].spec.limit == 1]
    for position in unrepeatable:
        if not file_lists[position][0].spec.optional:
            return position
    if unrepeatable:
        return unrepeatable[0]
    # Every list may be repeated, but the longest never is.
    lengths = [len(files) for files in file_lists]
    return lengths.index(max(lengths))


def _expand_glob(host: Host, glob: str) -> list[str]:
    """Returns the host paths that match, sorted as text. Links are included even if they dangle."""
    segments = globs.normalise_path(glob).split("/")[1:]
    # All segments are compiled first, so that a bad one is reported even if nothing leads to it.
    patterns = [globs.compile_glob(segment) if globs.is_glob(segment) else None for segment in segments]
    paths = [""]
    for depth, (segment, pattern) in enumerate(zip(segments, patterns, strict=True), start=1):
        is_last = depth == len(segments)
        if pattern is None and not is_last:
            paths = [f"{path}/{segment}" for path in paths]
            continue
        max_paths = limits.GLOB_MATCHES if is_last else _MAX_DIRECTORIES_SEARCHED
        parents = paths
        paths = []
        for parent in parents:
            names = host.list_names(parent or "/")
            if pattern:
                paths += [f"{parent}/{name}" for name in names if pattern.fullmatch(name)]
            elif segment in names:
                paths.append(f"{parent}/{segment}")
            if len(paths) > max_paths:
                raise globs.TooManyMatchesError(f"{glob} matches more than {limits.GLOB_MATCHES} paths; narrow it")
    return sorted(paths)


def _format_field_path(group: Group, position: int) -> str:
    return f"{group.field_path}.paths[{position}].path"


def _find_files(scan: ScanContext, group: Group, position: int) -> list[MatchedFile]:
    """Returns the usable files that one entry of the group matches."""
    path_spec = group.spec.paths[position]
    field_path = _format_field_path(group, position)
    try:
        paths = _expand_glob(scan.host, path_spec.path)
    except globs.BadGlobError as error:
        scan.report_invalid_spec(field_path, str(error))
        return []
    except globs.TooManyMatchesError as error:
        scan.report_too_many(field_path, str(error))
        return []
    if not paths:
        # In its container the agent sees only what is mounted, so a forbidden path would pass for a missing one.
        fixed_part = globs.get_fixed_prefix(path_spec.path)
        fixed_target = scan.host.find_or_none(fixed_part)
        resolved = fixed_target.path if fixed_target else fixed_part
        if scan.check_path_allowed(group, fixed_part, resolved, field_path) and not path_spec.optional:
            advice = "correct it, or set `optional: true` if the node need not have it"
            scan.report_no_match(field_path, f"{path_spec.path} matches nothing, so its group has no devices; {advice}")
    files = scan.remember_each(_resolve_file, [(group, position, path) for path in paths])
    return [file for file in files if file]


def _resolve_file(scan: ScanContext, group: Group, position: int, path: str) -> MatchedFile | None:
    field_path = _format_field_path(group, position)
    resolved = scan.host.find_or_none(path)
    if resolved is None:
        # If the name is gone too, the file has just been removed, which is no problem.
        if posixpath.basename(path) in scan.host.list_names(posixpath.dirname(path)):
            scan.report("DanglingLink", field_path, f"{path} is a link that leads nowhere, so it is skipped")
        return None
    if make_printable(path) != path or make_printable(resolved.path) != resolved.path:
        scan.report("UnusableName", field_path, f"{path} is skipped, since its name is not valid UTF-8")
        return None
    if not scan.check_path_allowed(group, path, resolved.path, field_path):
        return None
    return MatchedFile(group.spec.paths[position], path, resolved)
