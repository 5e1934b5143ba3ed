"""A /proc made of plain files."""


class FakeProc:
    """Has the process 1 from the start, so that a `ProcessTable` takes it for the host's."""

    def __init__(self, path):
        self.path = path
        self._ended = 0
        self.start(1, "systemd", "/init.scope")

    def start(self, pid, command="python", cgroup="/", *, start_ticks=1, parent=1, state="S"):
        """Adds a process in place of any with that PID, and returns its directory. `cgroup` is a path of cgroup v2."""
        folder = self.path / str(pid)
        if folder.exists():
            self.end(pid)
        folder.mkdir(parents=True)
        (folder / "cgroup").write_text(f"0::{cgroup}\n")
        fields = f"{state} {parent} {pid} {pid} 0 -1 4194560 0 0 0 0 0 0 0 0 20 0 1 0 {start_ticks} 0 0"
        (folder / "stat").write_text(f"{pid} ({command}) {fields}\n")
        return folder

    def end(self, pid):
        """The directory is renamed, so that no later process gets its inode number, as in a real /proc."""
        self._ended += 1
        (self.path / str(pid)).rename(self.path / f"ended-{self._ended}")
