import json
import os
import re

import pytest
import yaml

from devledger.api.errors import InputError
from devledger.cluster import credentials
from devledger.cluster.client import connect
from tests.support import kubeconfigs
from tests.support.certificates import data, issue

SERVER = {"server": "https://cluster.test"}


def sound(cluster=None, user=None, **fields):
    return yaml.safe_dump(kubeconfigs.config(SERVER | (cluster or {}), user or {"token": "t"}) | fields)


BAD_KUBECONFIGS = [
    (None, "no such kubeconfig"),
    ("[", "not valid YAML"),
    ("[" * 5000, "nest"),
    ("", "it has no current-context"),
    ("words", "expected YAML or JSON objects"),
    (sound(clusters={"lab": {}}), "clusters: must be"),
    (sound(clusters=["lab"]), "clusters[0]: must be a mapping"),
    (sound(clusters=None), 'it has no cluster "lab"'),
    (sound(users=[]), 'it has no user "lab"'),
    (sound(**{"current-context": "gone"}), 'it has no context "gone"'),
    (sound({"server": None}), "clusters[lab].server: is required"),
    (sound({"server": "cluster.test:6443"}), "clusters[lab].server: must be a URL"),
    (sound({"server": "https://cluster.test:port"}), "clusters[lab].server: "),
    (sound({"certificate-authority": "ca.crt"}), "/ca.crt: No such file"),
    (sound({"certificate-authority-data": "DATA+OMITTED"}), "not a certificate in PEM form"),
    (sound({"certificate-authority-data": issue("ca").pem}), "certificate-authority-data: must be base64"),
    (sound(user={"client-certificate-data": data(issue("me").pem)}), "certificate and key are not a matching"),
    (sound(user={"token": "a\nb"}), "users[lab].token: must be one line"),
    (sound(user={"tokenFile": "absent"}), "/absent: No such file"),
    (sound(user={"as-groups": ["admins"]}), "need `as`"),
    (sound(user={"exec": {"command": "login"}}), "users[lab].exec.apiVersion: is required"),
    (sound(user={"auth-provider": {"name": "azure", "config": {}}}), "auth-provider.name: must be 'oidc' or 'gcp'"),
]


# The IDs leave the content out: some of it is a new certificate in each process, and all workers must collect alike.
@pytest.mark.parametrize(("content", "cause"), BAD_KUBECONFIGS, ids=[cause for _, cause in BAD_KUBECONFIGS])
def test_a_bad_kubeconfig_gives_one_line_that_names_it(tmp_path, content, cause):
    path = tmp_path / "config"
    if content is not None:
        path.write_text(content)
    with pytest.raises(InputError, match=rf"\A{path}: [^\n]*{re.escape(cause)}[^\n]*\Z"):
        credentials.find(path, None)


@pytest.mark.parametrize(
    "save",
    [
        lambda config: json.dumps(config, indent="\t").encode(),
        lambda config: yaml.safe_dump(config).replace("\n", "\r\n").encode("utf-8-sig"),
        lambda config: yaml.safe_dump(config).encode("utf-16"),
        lambda config: f"---\n{yaml.safe_dump(config)}---\n".encode(),
    ],
    ids=["JSON", "BOM and CRLF", "UTF-16", "separators"],
)
async def test_a_kubeconfig_is_read_however_it_was_saved(mirror, tmp_path, save):
    (tmp_path / "config").write_bytes(save(kubeconfigs.config(mirror.cluster, {"token": "t"})))
    async with connect(tmp_path / "config") as client:
        assert await mirror.who(client) == "Bearer t"


async def test_of_several_files_the_first_decides_and_each_has_its_own_folder(mirror, tmp_path, monkeypatch):
    first = kubeconfigs.write(tmp_path / "a/config", mirror.cluster, {"tokenFile": "token"}, namespace="team")
    loser = kubeconfigs.write(tmp_path / "loser", SERVER, {"token": "loser"})
    broken = kubeconfigs.write(tmp_path / "broken", {"server": 7}, {"exec": []}, name="broken")
    cluster = {"server": mirror.url + "/", "certificate-authority": "ca.crt"}
    last = kubeconfigs.write(tmp_path / "b/config", cluster, {}, name="last")
    last.write_text(last.read_text().replace("user: last", "user: lab"))
    (tmp_path / "a/token").write_text("first")
    (tmp_path / "b/ca.crt").write_text(mirror.authority.pem)
    (tmp_path / "empty").touch()
    files = ["", tmp_path / "absent", tmp_path / "empty", first, loser, broken, last]
    monkeypatch.setenv("KUBECONFIG", os.pathsep.join(map(str, files)))

    for context, namespace in ((None, "team"), ("last", "default")):
        async with connect(context=context) as client:
            assert (await mirror.who(client), client.namespace) == ("Bearer first", namespace)


async def test_the_kubeconfig_at_home_comes_before_a_pods_service_account(mirror, tmp_path, monkeypatch):
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setattr(credentials, "SERVICE_ACCOUNT", tmp_path)
    with pytest.raises(InputError, match=r"cannot read the pod's service account: \S+/ca.crt: No such file"):
        credentials.find(None, None)
    kubeconfigs.write(tmp_path / ".kube/config", mirror.cluster, {"username": "me", "password": 1234})
    async with connect() as client:
        assert await mirror.who(client) == f"Basic {data('me:1234')}"


async def test_data_comes_before_a_file(mirror):
    pair = issue("me", mirror.authority)
    user = {"client-certificate-data": data(pair.pem), "client-key-data": data(pair.key_pem), "client-key": "absent"}
    async with connect(mirror.kubeconfig(user)) as client:
        assert await mirror.who(client) == "me"
