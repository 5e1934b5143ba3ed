"""The host's devices under the spec in force, and answers to what else a snapshot asks about the host."""

from collections.abc import Sequence

from devledger.agent.observers.inbox import Inbox
from devledger.devices.device import HostDevice
from devledger.ledger.configuration import Configuration
from devledger.ledger.observations import Answers, Observations, Questions
from devledger.sources.files import describe_file, list_dev_paths
from devledger.sources.host import Host
from devledger.sources.watcher import HostWatcher


class HostObserver:
    def __init__(self, host: Host, saved: Observations, inbox: Inbox, *, xids: bool) -> None:
        self.watcher = HostWatcher(host, saved.configuration.spec, saved.survey, inbox.touch, xids=xids)
        self._host = host
        self._configurations = [saved.configuration]
        """The one that was last surveyed, and those that are wanted since."""
        self._answers = Answers()
        self._answered_at = 0

    @property
    def configuration(self) -> Configuration:
        """The one that the survey was made under."""
        while self._configurations[0].spec is not self.watcher.spec:
            del self._configurations[0]
        return self._configurations[0]

    @property
    def current(self) -> bool:
        return self.watcher.first_scan_done.is_set() and self.configuration is self._configurations[-1]

    def configure(self, configuration: Configuration) -> None:
        if configuration != self._configurations[-1]:
            self._configurations.append(configuration)
            self.watcher.configure(configuration.spec)

    def answers(self, questions: Questions, offered: Sequence[HostDevice]) -> Answers:
        """They hold until the next scan. `offered` are the served devices as last seen."""
        if self._answered_at != self.watcher.scan_count or not self._answers.cover(questions):
            host, known = self._host, self.watcher.survey.devices
            answers = Answers(
                asked=questions,
                files={path: describe_file(host, known, path) for path in questions.paths},
                absent=frozenset(path for path in questions.paths if not host.exists(path)),
                nodes=list_dev_paths(host) if questions.nodes else (),
                earlier=tuple(
                    self.watcher.get_resource_devices(
                        spec, (each for each in offered if each.row.resource == spec.name)
                    )
                    for spec in questions.earlier
                ),
            )
            self._answered_at = self.watcher.scan_count
            if answers != self._answers:
                self._answers = answers
        return self._answers
