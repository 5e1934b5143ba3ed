"""Backs up and restores a sandbox's etcd."""

import shutil

from tests.support.waiting import eventually


def copy_etcd(cluster, source, target):
    """Copies one folder of the sandbox over another while the control plane is stopped. The live one is `etcd`."""
    sandbox = cluster.sandbox
    etcd = sandbox.process("etcd")
    sandbox.api_server.stop(force=True)
    etcd.stop()
    shutil.rmtree(sandbox.folder / target, ignore_errors=True)
    shutil.copytree(sandbox.folder / source, sandbox.folder / target)
    etcd.start()
    sandbox.api_server.start()
    eventually(cluster.api.ready, 90)
