import pytest

from tests.support.commands import run


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ((), "Missing option '--reason'"),
        (("--reason", " "), "--reason: must have 1 to 1024 characters"),
        (("--reason", "x" * 1025), "--reason: must have 1 to 1024 characters"),
        (("--reason", "a\x1b[2Jb"), "--reason: must be one line of plain text"),
        (("--reason", "fan", "--timeout", "5"), '--timeout: "5" is not a duration'),
    ],
)
def test_a_wrong_flag_is_named_before_any_cluster_is_asked(flags, words, tmp_path):
    done = run("cordon", "SIM-0", *flags, "--kubeconfig", tmp_path / "absent")
    assert (done.returncode, words in done.stderr) == (2, True), done.stderr
