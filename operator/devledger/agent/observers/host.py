"""Observes the host's devices under the spec in force, and answers the ledger's other questions about the host.

Scans run in the background, so the latest survey can belong to an older configuration than the latest one. The observer
keeps both, so that a snapshot always pairs a survey with the configuration that it was made under.
"""

from collections.abc import Sequence

from devledger.agent.observers.inbox import Inbox
from devledger.devices.device import HostDevice
from devledger.ledger.configuration import Configuration
from devledger.ledger.observations import Answers, Observations, Questions
from devledger.sources.files import describe_file, list_dev_paths
from devledger.sources.host import Host
from devledger.sources.watcher import HostWatcher


class HostObserver:
    def __init__(self, host: Host, saved: Observations, inbox: Inbox) -> None:
        self.watcher = HostWatcher(host, saved.configuration.spec, saved.survey, inbox.wake_loop)
        self._host = host
        self._configurations = [saved.configuration]
        """The configuration of the latest survey, followed by those that were requested since."""
        self._answers = Answers()
        self._answered_at_scan = 0

    @property
    def configuration(self) -> Configuration:
        """The configuration that the latest survey was made under."""
        while self._configurations[0].spec is not self.watcher.spec:
            del self._configurations[0]
        return self._configurations[0]

    @property
    def is_current(self) -> bool:
        """Whether the host has been scanned under the latest configuration and container runtime."""
        has_scanned = self.watcher.first_scan_done.is_set() and self.watcher.has_scanned_for_runtime
        return has_scanned and self.configuration is self._configurations[-1]

    def configure(self, configuration: Configuration) -> None:
        if configuration != self._configurations[-1]:
            self._configurations.append(configuration)
            self.watcher.configure(configuration.spec)

    def answer_questions(self, questions: Questions, offered: Sequence[HostDevice]) -> Answers:
        """Answers the questions, from a cache until the next scan. `offered` are the served devices as last seen."""
        if self._answered_at_scan == self.watcher.scan_count and self._answers.cover(questions):
            return self._answers
        answers = self._read_answers(questions, offered)
        self._answered_at_scan = self.watcher.scan_count
        if answers != self._answers:  # Equal answers stay the same object, which makes later comparisons cheap.
            self._answers = answers
        return self._answers

    def _read_answers(self, questions: Questions, offered: Sequence[HostDevice]) -> Answers:
        host = self._host
        surveyed = self.watcher.survey.devices
        devices_under_earlier_specs = []
        for spec in questions.earlier:
            last_offered = (device for device in offered if device.row.resource == spec.name)
            devices_under_earlier_specs.append(self.watcher.get_resource_devices(spec, last_offered))
        return Answers(
            asked=questions,
            files={path: describe_file(host, surveyed, path) for path in questions.paths},
            absent=frozenset(path for path in questions.paths if not host.exists(path)),
            nodes=list_dev_paths(host) if questions.nodes else (),
            earlier=tuple(devices_under_earlier_specs),
        )
