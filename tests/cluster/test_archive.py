"""The archive as tenants and administrators reach it, through the API server and past it."""

import http.client
import json
import ssl

import pytest
import yaml

from devledger.api import archive as api
from devledger.api import names
from devledger.sandbox import installation
from devledger.sandbox.api import RefusedError
from tests.support import certificates, manual
from tests.support.archive import ask, every, findings, install
from tests.support.cluster import resource
from tests.support.pods import SIM_GPU
from tests.support.waiting import eventually, until_passes
from tools.manifests import ROOT

MANIFESTS = ROOT / "manifests/archive"
WARN = "pod-security.kubernetes.io/warn"
ONE = {SIM_GPU: 1}
FOR_TENANTS = ("deviceholds", "deviceusages", "devicesuspects", "archivegaps", "freedevices", "devicecapacities")


def refusal(call, *arguments, **query):
    with pytest.raises(RefusedError) as refused:
        call(*arguments, **query)
    return refused.value.status, str(refused.value)


def pods(holds):
    return sorted(hold["pod"] for hold in holds)


def test_a_tenant_sees_its_own_past_and_what_is_free_and_nothing_of_others(simulated_cluster, tmp_path):
    cluster, own, other = simulated_cluster, simulated_cluster.namespace, simulated_cluster.new_namespace()
    install(cluster, f"sqlite:///{tmp_path}/archive.db")
    cluster.serve_cards(cluster.node1)
    token = cluster.token("view")
    tenant, config = cluster.api_as(token), f"--kubeconfig={cluster.kubeconfig(token)}"
    secret = cluster.run_pod("secret-project", namespace=other, resources={SIM_GPU: 5})
    cluster.wait_for_binding(secret, phase="Bound")
    cluster.run_pod("trained", resources=ONE, command="sleep 1", labels={"app": "train"})
    cluster.run_pod("crashed", resources=ONE, command="sleep 1; exit 3")
    running = cluster.run_pod("serving", resources=ONE)
    reason = {"node": cluster.node1.name, "device": secret.cards()[0], "reason": f"broke {other}/secret-project"}
    cluster.create(resource("DeviceCordon", "broken", spec=reason))
    cluster.wait_for_inventory(cluster.node1, lambda status: any(row.cordoned for row in status.devices))

    def outcomes():
        return {hold["pod"]: hold.get("exitCode") for hold in every(tenant, "deviceholds", own)}

    eventually(lambda: outcomes() == {"trained": 0, "crashed": 3, "serving": None})
    assert "secret-project" in pods(every(cluster.api, "deviceholds"))

    table = cluster.kubectl(config, "get", "deviceholds", "--chunk-size=1").stdout.splitlines()
    assert table[0].split() == ["POD", "NODE", "DEVICES", "STARTED", "ENDED", "OUTCOME"]
    rows = {line.split()[0]: line.split()[1:] for line in table[1:]}
    assert (len(table), rows["trained"][-1]) == (4, "Succeeded")
    assert [*rows["serving"][:2], *rows["serving"][3:]] == ["node-1", *running.cards(), "<none>", "Running"]
    assert pods(every(tenant, "deviceholds", own, labelSelector="app in (train)")) == ["trained"]
    assert pods(every(tenant, "deviceholds", own, fieldSelector="failed=true,node=node-1,since=1h")) == ["crashed"]
    assert [total["key"] for total in every(tenant, "deviceusages", own)] == [own]
    assert sum(row["holds"] for row in every(tenant, "devicesuspects", own)) == 2

    # Neither another path nor a parameter leads out of the namespace.
    for plural in FOR_TENANTS:
        assert refusal(ask, tenant, plural)[0] == refusal(ask, tenant, plural, other)[0] == 403
        told = json.dumps(ask(tenant, plural, own))
        assert other not in told
        assert secret.name not in told
        assert secret.uid not in told
    for plural in ("devicechanges", "archivestatuses"):
        assert refusal(ask, tenant, plural)[0] == refusal(ask, tenant, plural, own)[0] == 403
    assert every(tenant, "deviceholds", own, fieldSelector=f"metadata.namespace={other}") == []
    assert every(tenant, "deviceholds", own, filter=json.dumps({"namespace": other})) == []
    assert every(tenant, "deviceholds", own, fieldSelector=f"device={secret.cards()[0]}") == []
    assert refusal(ask, tenant, "deviceholds", own, fieldSelector="spec.x=1")[0] == 400

    free = every(tenant, "freedevices", own)
    assert {row["device"] for row in free} < {f"SIM-{n}" for n in range(8)} - {*secret.cards(), *running.cards()}
    (capacity,) = json.loads(cluster.devledger("free", config, "-n", own, "-o", "json").stdout)
    # To the scheduler, the holder of the cordoned card takes up the room of one of the two that are idle.
    assert (len(free), capacity["free"], capacity["used"]) == (1, 1, 6)
    pinned = cluster.run_pod(resources=ONE, annotations={names.USE_ANNOTATION: free[-1]["pin"]})
    assert pinned.cards() == [free[-1]["device"]]
    done = cluster.devledger("history", config, "-n", own, "--failed", "-o", "json")
    assert (pods(json.loads(done.stdout)), "archive" in done.stderr) == (["crashed"], True)

    _, for_tenants = manual.examples("tasks/keep-history-for-a-year.md")
    context = cluster.kubeconfig(token)
    cluster.kubectl(f"--kubeconfig={context}", "config", "set-context", "--current", f"--namespace={own}")
    assert "trained" in manual.shell(for_tenants, ROOT, cluster.sandbox.environment() | {"KUBECONFIG": str(context)})

    # A namespace goes as usual, and one of the same name starts with no past. An administrator still has it.
    cluster.delete("pods", None, other, grace=0)
    cluster.delete("namespaces", other)
    eventually(lambda: not cluster.get("namespaces", other))
    heir = cluster.api_as(cluster.token("view", cluster.new_namespace(other)))
    forged = json.dumps({"createdSince": "2000-01-01T00:00:00Z"})
    for plural in ("deviceholds", "deviceusages", "devicesuspects"):
        assert eventually(lambda plural=plural: ask(heir, plural, other, filter=forged))["items"] == []
    assert pods(json.loads(cluster.devledger("history", "-n", other, "-o", "json").stdout)) == ["secret-project"]


class Caller:
    """Calls the port of the sandbox's own archive, as something in the cluster's network could."""

    def __init__(self, sandbox, *files):
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
        if files:
            tls.load_cert_chain(*files)
        port = sandbox.state.ports["archive-api"]
        self._connection = http.client.HTTPSConnection("127.0.0.1", port, context=tls, timeout=5)

    def status(self):
        """None if TLS refuses it. The connection is kept for the next call."""
        claim = {"X-Remote-User": "admin", "X-Remote-Group": "system:masters"}
        try:
            self._connection.request("GET", f"/apis/{api.API_VERSION}/deviceholds", headers=claim)
            with self._connection.getresponse() as response:
                response.read()
                return response.status
        except OSError:
            self._connection.close()
            return None


def test_only_the_front_proxy_is_answered_and_its_authority_may_change(simulated_cluster, tmp_path):
    cluster, sandbox = simulated_cluster, simulated_cluster.sandbox
    install(cluster, f"sqlite:///{tmp_path}/archive.db")
    where = ("configmaps", "extension-apiserver-authentication")
    before = cluster.get(*where, "kube-system")["data"]
    (name,) = json.loads(before["requestheader-allowed-names"])
    authority = certificates.issue("next", authority=True)

    def caller(stem):
        return Caller(sandbox, *(sandbox.state.pki / f"{stem}.{end}" for end in ("crt", "key")))

    successor, misnamed = (
        Caller(sandbox, *certificates.issue(it, authority).save(tmp_path / it)) for it in (name, "x")
    )
    eventually(lambda: caller("front-proxy").status() == 200)
    assert [it.status() for it in (Caller(sandbox), caller("kubelet-client"), successor)] == [None] * 3

    both = {"requestheader-client-ca-file": before["requestheader-client-ca-file"] + authority.pem}
    cluster.patch(*where, {"data": both}, "kube-system")
    try:
        eventually(lambda: successor.status() == 200)
        assert misnamed.status() == 401
    finally:
        cluster.patch(*where, {"data": before}, "kube-system")
    eventually(lambda: successor.status() is None)
    eventually(lambda: ask(cluster.api, "deviceholds"))
    assert successor.status() is None

    # Its own rights cannot send the API server's calls elsewhere, nor mint a token.
    own = cluster.api_as(sandbox.archive.token)
    elsewhere = {"spec": {"service": {"name": "other"}}}
    assert "only caBundle" in refusal(own.patch, "apiservices", api.API_SERVICE, elsewhere)[1]
    spec = cluster.get("apiservices", api.API_SERVICE)["spec"] | {"group": "example.com"}
    another_api = resource("APIService", "v1alpha1.example.com", "apiregistration.k8s.io/v1", spec=spec)
    assert "only its own API" in refusal(own.create, another_api)[1]
    secret = resource("Secret", "token", "v1", type="Opaque")
    assert "only the Secret" in refusal(own.create, secret, names.DEFAULT_NAMESPACE)[1]

    # By the third certificate the first has expired, so an answer shows that both sides have moved on.
    sandbox.archive.stop()
    cluster.delete("secrets", api.SECRET, names.DEFAULT_NAMESPACE)
    made = sandbox.archive.log().count("made a certificate")
    sandbox.archive.restart(["--certificate-lifetime=3s"])
    eventually(lambda: sandbox.archive.log().count("made a certificate") >= made + 3)
    eventually(lambda: installation.archive_answers(cluster.api))


def wait_until_doctor_is_content(cluster):
    """An archive that has just started may lag behind. A node's warning is of an outage in an earlier test."""

    def check():
        complaints = [finding for finding in findings(cluster) if finding["level"] != "ok"]
        assert [finding for finding in complaints if not finding["subject"].startswith("node/")] == []

    until_passes(check)


def test_the_cluster_is_content_with_it_and_doctor_and_cleanup_see_to_one_that_is_gone(simulated_cluster, tmp_path):
    cluster, sandbox = simulated_cluster, simulated_cluster.sandbox
    assert [(it["level"], "not installed" in it["message"]) for it in findings(cluster)] == [("ok", True)]
    install(cluster, f"sqlite:///{tmp_path}/archive.db")
    listed = cluster.kubectl("api-resources", f"--api-group={api.GROUP}", "-o", "name")
    assert (f"deviceholds.{api.GROUP}" in listed.stdout.split(), listed.stderr) == (True, "")
    assert cluster.kubectl("get", "all").stderr.startswith("No resources found")
    assert cluster.kubectl("explain", "pods.kind").stderr == ""
    assert "paths" in cluster.api.request("GET", "/openapi/v2")
    wait_until_doctor_is_content(cluster)

    # Applying the manifests again, as Argo CD and Flux do, finds nothing to change.
    stored = cluster.get("apiservices", api.API_SERVICE)
    installation.apply_manifests(sandbox.state, cluster.api, installation.render_archive(sandbox.state))
    assert cluster.get("apiservices", api.API_SERVICE)["spec"] == stored["spec"]
    assert stored["spec"]["caBundle"]

    cluster.operator.stop()  # It would withdraw the APIService.
    sandbox.archive.stop(force=True)
    installation.probe_archive(cluster.api)

    def doctor_names_the_remedy():
        (finding,) = findings(cluster)
        assert finding["level"] == "problem"
        assert "no namespace can finish being deleted" in finding["message"]
        assert f"kubectl delete apiservice {api.API_SERVICE}" in finding["remedy"]

    until_passes(doctor_names_the_remedy)
    label = f"{names.MODEL_LABEL_PREFIX}A100"
    cluster.create(
        resource("Node", "retired", "v1") | {"metadata": {"name": "retired", "labels": {label: "8", "a": "b"}}}
    )

    def cleaned():
        return {it["name"]: it["state"] for it in json.loads(cluster.devledger("cleanup", "-o", "json").stdout)}

    assert cleaned().items() >= {api.API_SERVICE: "Registered", "retired": "LabelsRemoved"}.items()
    assert cluster.get("nodes", "retired")["metadata"]["labels"] == {"a": "b"}
    cluster.delete("services", api.NAME, names.DEFAULT_NAMESPACE)
    assert cleaned()[api.API_SERVICE] == "Removed"
    assert cluster.get("apiservices", api.API_SERVICE) is None


def test_a_namespace_is_deleted_while_the_archive_is_down_and_the_archive_comes_back(simulated_cluster, tmp_path):
    cluster, sandbox = simulated_cluster, simulated_cluster.sandbox
    install(cluster, f"sqlite:///{tmp_path}/archive.db")
    doomed = cluster.new_namespace()
    cluster.namespaces.remove(doomed)

    sandbox.archive.stop(force=True)
    installation.probe_archive(cluster.api)
    eventually(lambda: not cluster.api.offers(api.GROUP))
    cluster.delete("namespaces", doomed)
    eventually(lambda: cluster.get("namespaces", doomed) is None, 90)

    installation.apply_manifests(sandbox.state, cluster.api, installation.render_archive(sandbox.state))
    assert cluster.kubectl("api-resources").stderr == ""
    assert "installed but down" in cluster.devledger("history").stderr
    (finding,) = findings(cluster)
    assert (finding["level"], "is not registered" in finding["message"]) == ("problem", True)

    sandbox.archive.start()
    sandbox.wait_for_archive()
    wait_until_doctor_is_content(cluster)


def make_volume(cluster, name):
    """A volume as a provisioner makes it, whose disk is deleted with its claim."""
    spec = {
        "capacity": {"storage": "10Gi"},
        "accessModes": ["ReadWriteOnce"],
        "csi": {"driver": "disks.example.com", "volumeHandle": name},
        "persistentVolumeReclaimPolicy": "Delete",
    }
    cluster.create(resource("PersistentVolume", name, "v1", spec=spec))


def test_doctor_names_a_missing_storage_class_and_the_volume_outlives_an_uninstall(simulated_cluster, tmp_path):
    cluster, sandbox, system = simulated_cluster, simulated_cluster.sandbox, names.DEFAULT_NAMESPACE
    rendered = yaml.safe_load_all(sandbox.kubectl("kustomize", MANIFESTS).stdout)
    (claim,) = [obj for obj in rendered if obj["kind"] == "PersistentVolumeClaim"]
    installation.apply_manifests(sandbox.state, cluster.api, installation.render_archive(sandbox.state))
    cluster.create(claim, system)

    def read_bound_volume():
        return cluster.get("persistentvolumeclaims", api.NAME, system)["spec"].get("volumeName")

    def read_volume():
        return cluster.get("persistentvolumes", "disk")

    (finding,) = findings(cluster)
    assert "no default StorageClass" in finding["message"]
    assert "archive.volume.storageClassName" in finding["remedy"]

    make_volume(cluster, "disk")
    cluster.patch("persistentvolumeclaims", api.NAME, {"metadata": {"labels": {"sync": "now"}}}, system)
    assert eventually(read_bound_volume) == "disk"
    install(cluster, f"sqlite:///{tmp_path}/archive.db", f"--retain-claim={api.NAME}")
    eventually(lambda: read_volume()["spec"]["persistentVolumeReclaimPolicy"] == "Retain")

    make_volume(cluster, "other")
    own = cluster.api_as(sandbox.archive.token)
    for name, spec in (
        ("other", {"persistentVolumeReclaimPolicy": "Retain"}),
        ("disk", {"persistentVolumeReclaimPolicy": "Delete"}),
        ("disk", {"claimRef": None}),
        ("disk", {"mountOptions": ["ro"]}),
    ):
        assert "its own volume" in refusal(own.patch, "persistentvolumes", name, {"spec": spec})[1]

    cluster.operator.stop()  # After an uninstall, only the garbage collector is left to remove the APIService.
    assert sandbox.kubectl("delete", "--ignore-not-found", "-k", MANIFESTS).returncode == 0
    eventually(lambda: read_volume()["status"]["phase"] == "Released")
    eventually(lambda: cluster.get("apiservices", api.API_SERVICE) is None)
    assert "disk" in cluster.devledger("cleanup", "--dry-run").stdout
    wait_until_doctor_is_content(cluster)

    installation.apply_manifests(sandbox.state, cluster.api, installation.render_archive(sandbox.state))
    (finding,) = [finding for finding in findings(cluster) if finding["level"] == "warning"]
    reservation = '{"spec":{"claimRef":{"uid":null}}}'
    assert f"kubectl patch pv disk -p '{reservation}'" in finding["remedy"]
    cluster.kubectl("patch", "pv", "disk", "-p", reservation)
    cluster.create(claim, system)
    assert eventually(read_bound_volume) == "disk"


@pytest.mark.long
def test_it_runs_beside_real_nodes_and_forgets_what_is_past_the_retention(cluster, tmp_path):
    install(cluster, f"sqlite:///{tmp_path}/archive.db", "--retention=4s")
    cluster.serve_cards(cluster.node1)
    cluster.run_pod("short", resources=ONE, command="exit 7")
    cluster.run_pod("long", resources=ONE)

    def exit_codes():
        return {hold["pod"]: hold.get("exitCode") for hold in every(cluster.api, "deviceholds", cluster.namespace)}

    eventually(lambda: exit_codes() == {"short": 7, "long": None})
    eventually(lambda: exit_codes() == {"long": None})


def test_it_takes_its_api_service_along_when_it_is_stopped_while_no_operator_runs(new_cluster):
    cluster = new_cluster(nodes=0, devledger=False, archive=True)
    cluster.api.patch("namespaces", names.DEFAULT_NAMESPACE, {"metadata": {"labels": {WARN: "restricted"}}})
    tried = cluster.sandbox.kubectl("apply", "--server-side", "--force-conflicts", "--dry-run=server", "-k", MANIFESTS)
    assert (tried.returncode, tried.stderr) == (0, "")
    assert cluster.get("apiservices", api.API_SERVICE)
    assert cluster.sandbox.archive.stop() == 0
    assert cluster.get("apiservices", api.API_SERVICE) is None
