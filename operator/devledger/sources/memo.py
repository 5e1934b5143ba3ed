"""Keeps the steps of a scan for the next one, each for as long as the files that it looked at stay the same.

Nothing is read from here in place of the host: a step that runs sees the present. One thread scans at a time, and
any other may call `outdated` and `concerns` meanwhile.
"""

import dataclasses
import errno
import itertools
import posixpath
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar, TypeVarTuple

from devledger.api.status import Problem
from devledger.sources.host import Host, directories_in, names_in, stamp_of, status_of, text_of

Question = tuple[Callable[[str], object], str]
"""A way to look, and the path as this process finds it."""

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

_LISTINGS = (names_in, directories_in)
_AMBIGUOUS = object()


def touched_by(path: str) -> set[Question]:
    """What may have another answer once this entry of a directory has come, gone or changed."""
    listings = ((listing, posixpath.dirname(path)) for listing in _LISTINGS)
    return {(status_of, path), (text_of, path), (stamp_of, path), *listings}


def _answer(question: Question) -> object:
    try:
        return question[0](question[1])
    except OSError as error:
        return error.errno


@dataclass(eq=False, slots=True)
class _Step:
    value: Any
    problems: list[Problem]
    needs: set[Hashable]
    """Questions, other steps, and what was given to `rest_on`."""


class Memo:
    def __init__(self, host: Host) -> None:
        self.host = dataclasses.replace(host, ask=self._ask)
        self._ask_host = host.ask
        self.problems: list[Problem] = []
        """A step that is not run again still adds what it added."""
        self.directories: set[str] = set()
        """Where a change may alter an answer, and is announced."""
        self._silent = host.real("/sys") + "/"
        self._answers: dict[Question, object] = {}
        # A step stands after those that it needs.
        self._steps: dict[Hashable, _Step] = {}
        self._needs: set[Hashable] = set()

    def remember(self, step: Callable[[Self, *Arguments], T], *arguments: *Arguments) -> T:
        """`step(self, *arguments)`, which is run only if it has not been since what it looked at last changed."""
        known = self._steps.get((step, arguments))
        if known is None:
            outer, self._needs, reported = self._needs, set(), len(self.problems)
            try:
                known = _Step(step(self, *arguments), self.problems[reported:], self._needs)
            except OSError:
                outer |= self._needs
                raise
            finally:
                self._needs = outer
            self._steps[step, arguments] = known
        elif known.problems:
            self.problems += known.problems
        self._needs.add(known)
        return known.value  # type: ignore[no-any-return]

    def remember_each(self, step: Callable[[Self, *Arguments], T], calls: Sequence[tuple[*Arguments]]) -> list[T]:
        """As `remember` for each, at a fraction of the cost where most are known."""
        known = list(map(self._steps.get, zip(itertools.repeat(step), calls)))
        self._needs.update(known)
        return [
            each.value if each and not each.problems else self.remember(step, *arguments)
            for each, arguments in zip(known, calls, strict=True)
        ]

    def rest_on(self, something: Hashable) -> None:
        """The running step is forgotten when `begin` has this among its `others`."""
        self._needs.add(something)

    def begin(self, changed: Iterable[Question], others: Iterable[Hashable]) -> None:
        """Starts a scan."""
        self._needs, void = set(), set(others)
        for question in self._answers.keys() & changed:
            del self._answers[question]
            void.add(question)
        forgotten = []
        for key, step in self._steps.items() if void else ():
            if not void.isdisjoint(step.needs):
                void.add(step)
                forgotten.append(key)
        for key in forgotten:
            del self._steps[key]

    def sweep(self) -> None:
        """Drops whatever the last scan had no use for."""
        live = set(self._needs)
        for step in reversed(self._steps.values()):
            if step in live:
                live |= step.needs
        self._steps = {key: step for key, step in self._steps.items() if step in live}
        if not self._answers.keys() <= live:
            self._answers = {question: answer for question, answer in self._answers.items() if question in live}
        self.directories = set(filter(None, map(self._announcer, self._answers)))

    def concerns(self, questions: set[Question]) -> bool:
        return any(question in self._answers for question in questions)

    def outdated(self) -> set[Question]:
        """Asks everything again. It builds nothing, and each system call lets other threads run."""
        return {question for question, answer in self._answers.copy().items() if _answer(question) != answer}

    def _ask(self, look: Callable[[str], object], path: str) -> object:
        try:
            answer = self._ask_host(look, path)
        except OSError as error:
            self._note((look, path), error.errno)
            raise
        self._note((look, path), answer)
        return answer

    def _note(self, question: Question, answer: object) -> None:
        self._needs.add(question)
        if question not in self._answers:
            self._answers[question] = answer
            if directory := self._announcer(question):
                self.directories.add(directory)
        elif self._answers[question] != answer:
            # Steps rest on two answers now, so some are wrong whichever holds.
            self._answers[question] = _AMBIGUOUS

    def _announcer(self, question: Question) -> str | None:
        """The directory whose events tell of another answer. sysfs sends none."""
        look, path = question
        if f"{path}/".startswith(self._silent) or self._answers[question] == errno.ENOTDIR:
            return None
        return path if look in _LISTINGS else path.rpartition("/")[0] or "/"
