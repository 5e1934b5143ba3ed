"""Memoises the steps of a scan, so that the next scan repeats only those whose files have changed.

A *lookup* is one read of the file system: a function of `host` and a local path. A *step* is a function call that goes
through `Memo.remember`. While a step runs, the memo records its lookups and the steps that it calls as its
dependencies. When a lookup changes, every step that depends on it, directly or not, is forgotten.

This is what keeps the agent cheap. One new file among 1,000 devices costs the work for one device, and the other 999
results stay the same objects, so later stages can skip them too. An idle agent only repeats the lookups and compares
their results. A step's arguments are its cache key, so the types that serve as arguments compare by identity
(`eq=False`), which is fast.

The memo never answers a lookup in place of the host: a step that runs sees the files as they are. One thread scans at a
time, and any other thread may call `find_outdated` and `depends_on_any` meanwhile.
"""

import dataclasses
import errno
import itertools
import posixpath
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar, TypeVarTuple

from devledger.api.status import Problem
from devledger.sources.deadline import Lookup, attempt_all
from devledger.sources.host import (
    Host,
    list_directory_names,
    list_entries,
    read_file_status,
    read_size_and_mtime,
    read_small_text,
)

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

_LISTING_FUNCTIONS = (list_entries, list_directory_names)
_CONFLICTING_RESULTS = object()
"""Replaces the result of a lookup that has given two different ones. No result equals it, so it is always outdated."""


def list_affected_lookups(path: str) -> set[Lookup]:
    """Returns the lookups whose result may differ after the file at this local path has appeared, gone or changed."""
    lookups: set[Lookup] = {(read_file_status, path), (read_small_text, path), (read_size_and_mtime, path)}
    parent = posixpath.dirname(path)
    for list_directory in _LISTING_FUNCTIONS:
        lookups.add((list_directory, parent))
    return lookups


@dataclass(eq=False, slots=True)
class _Step:
    """The outcome of one memoised call."""

    value: Any
    problems: list[Problem]
    dependencies: set[Hashable]
    """Lookups, other steps, and the keys that were given to `Memo.depend_on`."""


class Memo:
    def __init__(self, host: Host) -> None:
        self.host = dataclasses.replace(host, look_up=self._look_up_and_record)
        """The host, changed so that every read through it becomes a dependency of the running step."""
        self.problems: list[Problem] = []
        """The problems reported so far. A step that is remembered adds its problems again without being run."""
        self.directories_to_watch: set[str] = set()
        """The local directories whose inotify events tell that a lookup may have changed."""
        self._look_up = host.look_up
        self._sysfs_prefix = host.to_local_path("/sys") + "/"
        # The result of a lookup that failed is its error number.
        self._results: dict[Lookup, object] = {}
        # A step is inserted when it ends, so it always comes after the steps that it depends on.
        self._steps: dict[Hashable, _Step] = {}
        # The dependencies of the running step. Outside any step, they are those of the scan itself.
        self._dependencies: set[Hashable] = set()

    def remember(self, function: Callable[[Self, *Arguments], T], *arguments: *Arguments) -> T:
        """Returns `function(self, *arguments)`, which is run only if it is new or one of its dependencies changed."""
        step = self._steps.get((function, arguments))
        if step is None:
            caller_dependencies = self._dependencies
            self._dependencies = set()
            first_problem = len(self.problems)
            try:
                value = function(self, *arguments)
                step = _Step(value, self.problems[first_problem:], self._dependencies)
            except OSError:
                # A failure is not remembered, but the caller that handles it depends on what has caused it.
                caller_dependencies |= self._dependencies
                raise
            finally:
                self._dependencies = caller_dependencies
            self._steps[function, arguments] = step
        elif step.problems:
            self.problems += step.problems
        self._dependencies.add(step)
        return step.value  # type: ignore[no-any-return]

    def remember_each(self, function: Callable[[Self, *Arguments], T], calls: Sequence[tuple[*Arguments]]) -> list[T]:
        """Works like `remember` for each tuple of arguments, but is much faster if most of the calls are remembered."""
        # `map` and `zip` fetch all the steps without a Python call for each, which counts with 1,000 devices.
        keys = zip(itertools.repeat(function), calls)
        steps = list(map(self._steps.get, keys))
        self._dependencies.update(steps)
        values: list[T] = []
        for step, arguments in zip(steps, calls, strict=True):
            if step and not step.problems:
                values.append(step.value)
            else:
                values.append(self.remember(function, *arguments))
        return values

    def depend_on(self, key: Hashable) -> None:
        """Makes the running step depend on something that is not a file. `begin_scan` is told when that changes."""
        self._dependencies.add(key)

    def begin_scan(self, changed_lookups: Iterable[Lookup], changed_keys: Iterable[Hashable]) -> None:
        """Forgets every step that depends on one of these lookups, or on one of these keys of `depend_on`."""
        self._dependencies = set()
        invalid = set(changed_keys)
        for lookup in self._results.keys() & changed_lookups:
            del self._results[lookup]
            invalid.add(lookup)
        if not invalid:
            return
        # One pass is enough, since each step comes after its dependencies.
        invalid_calls = []
        for call, step in self._steps.items():
            if not invalid.isdisjoint(step.dependencies):
                invalid.add(step)
                invalid_calls.append(call)
        for call in invalid_calls:
            del self._steps[call]

    def drop_unused(self) -> None:
        """Drops the steps and lookups that the last scan did not use, so that memory does not grow as devices go."""
        used = set(self._dependencies)
        for step in reversed(self._steps.values()):
            if step in used:
                used |= step.dependencies
        self._steps = {call: step for call, step in self._steps.items() if step in used}
        if not self._results.keys() <= used:
            self._results = {lookup: result for lookup, result in self._results.items() if lookup in used}
        directories = set()
        for lookup in self._results:
            if directory := self._find_directory_to_watch(lookup):
                directories.add(directory)
        self.directories_to_watch = directories

    def depends_on_any(self, lookups: set[Lookup]) -> bool:
        return any(lookup in self._results for lookup in lookups)

    def find_outdated(self) -> set[Lookup]:
        """Repeats every lookup, and returns those whose result has changed.

        This builds no devices, and each system call releases the GIL, so it hardly delays other threads.
        """
        outdated = set()
        # The copy lets a scan in another thread add lookups meanwhile.
        recorded_results = self._results.copy()
        outcomes = attempt_all(list(recorded_results))
        for (lookup, recorded_result), outcome in zip(recorded_results.items(), outcomes, strict=True):
            result = outcome.errno if isinstance(outcome, OSError) else outcome
            if result != recorded_result:
                outdated.add(lookup)
        return outdated

    def _look_up_and_record(self, read: Callable[[str], object], path: str) -> object:
        try:
            result = self._look_up(read, path)
        except OSError as error:
            self._record((read, path), error.errno)
            raise
        self._record((read, path), result)
        return result

    def _record(self, lookup: Lookup, result: object) -> None:
        self._dependencies.add(lookup)
        if lookup not in self._results:
            self._results[lookup] = result
            if directory := self._find_directory_to_watch(lookup):
                self.directories_to_watch.add(directory)
        elif self._results[lookup] != result:
            # Some steps have used the earlier result and some this one, so some are wrong whichever is current.
            self._results[lookup] = _CONFLICTING_RESULTS

    def _find_directory_to_watch(self, lookup: Lookup) -> str | None:
        """Returns the directory whose inotify events tell that the lookup may have changed, if there is one."""
        read, path = lookup
        if f"{path}/".startswith(self._sysfs_prefix):
            return None  # sysfs sends no inotify events.
        if self._results[lookup] == errno.ENOTDIR:
            return None
        if read in _LISTING_FUNCTIONS:
            return path
        return path.rpartition("/")[0] or "/"
