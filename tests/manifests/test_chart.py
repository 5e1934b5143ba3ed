import os
import re

import pytest
import yaml

from devledger.api import archive, names
from tools import manifests
from tools.manifests import CHART, ROOT

EVERYTHING = {
    "image": {"repository": "registry.example.com/devledger", "digest": "sha256:" + "0" * 64, "pullSecrets": ["pull"]},
    "createNamespace": True,
    "criticalPodQuota": True,
    "pins": {"enabled": True},
    "archive": {"retention": "90d", "volume": {"size": "1Ti", "storageClassName": "fast", "retain": True}},
    "agent": {
        "allowPaths": ["/opt/vc"],
        "nvml": {"hostPaths": ["/opt/driver"], "driverRoots": ["/opt/driver"]},
        "seLinuxOptions": {"type": "spc_t"},
        "podLabels": {"team": "infra"},
        "podAnnotations": {"note": "a: b"},
    },
    "operator": {"copyLabels": ["team"], "disruptionBudget": 3, "extraArgs": ["--sweep-period=30s"]},
    "monitoring": {"podMonitor": True, "prometheusRule": True, "dashboard": True, "allowedNamespaces": ["monitoring"]},
}
AS_KUSTOMIZE = {"createNamespace": True, "criticalPodQuota": True, "archive": {"volume": {"retain": True}}}
WITHOUT_ARCHIVE = {"archive": {"enabled": False}}


def preset(name):
    return yaml.safe_load((ROOT / CHART / f"presets/{name}.yaml").read_text())


def documented(page):
    return re.findall(r"```yaml\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def example_values():
    yield pytest.param({}, id="defaults")
    yield pytest.param(EVERYTHING, id="everything")
    for path in sorted((ROOT / CHART / "presets").iterdir()):
        yield pytest.param(preset(path.stem), id=path.stem)
    for page in (
        "tasks/keep-history-for-a-year.md",
        "getting-started/install.md",
        "reference/metrics.md",
        "reference/security.md",
    ):
        yield from (pytest.param(yaml.safe_load(text), id=page) for text in documented(page) if "# values" in text)
    argo, _ = yaml.safe_load_all((ROOT / "manifests/gitops/argocd/applications.yaml").read_text())
    yield pytest.param(argo["spec"]["source"]["helm"]["valuesObject"], id="argocd")
    *_, flux = yaml.safe_load_all((ROOT / "manifests/gitops/flux/devledger.yaml").read_text())
    yield pytest.param(flux["spec"]["values"], id="flux")


def pod(objects, component):
    kind = {"agent": "DaemonSet", "operator": "Deployment", "archive": "Deployment"}[component]
    return objects[f"{kind}/devledger-{component}"]["spec"]["template"]["spec"]


def host_mounts(objects):
    """Host path -> (path in the agent's container, whether it is writable)."""
    agent = pod(objects, "agent")
    paths = {volume["name"]: volume["hostPath"]["path"] for volume in agent["volumes"]}
    mounts = agent["containers"][0]["volumeMounts"]
    return {paths[mount["name"]]: (mount["mountPath"], not mount.get("readOnly")) for mount in mounts}


def test_the_generated_files_are_what_the_chart_renders():
    assert [str(path) for path, text in manifests.render().items() if (ROOT / path).read_text() != text] == []


@pytest.mark.parametrize(("folder", "pins"), [("manifests", False), ("manifests/pins", True)])
def test_kustomize_installs_the_same_objects_as_helm(chart, kustomize, folder, pins):
    from_helm = chart(AS_KUSTOMIZE | {"pins": {"enabled": pins}})
    definitions = [item for item in from_helm.values() if item["kind"] == "CustomResourceDefinition"]
    assert [item["metadata"].pop("annotations")["helm.sh/resource-policy"] for item in definitions] == ["keep"] * 6
    assert kustomize(folder) == from_helm
    assert (f"MutatingWebhookConfiguration/{names.WEBHOOK_CONFIGURATION}" in from_helm) == pins


def test_the_documented_overlay_changes_only_the_image(kustomize, tmp_path):
    (overlay,) = [text for text in documented("getting-started/install.md") if "kind: Kustomization" in text]
    (tmp_path / "kustomization.yaml").write_text(overlay.replace("../devledger", os.path.relpath(ROOT, tmp_path)))
    expected = kustomize("manifests/pins")
    for component in ("agent", "operator", "archive"):
        container = pod(expected, component)["containers"][0]
        container["image"] = "registry.example.com/" + container["image"]
    assert kustomize(tmp_path) == expected


@pytest.mark.parametrize("values", list(example_values()))
def test_each_example_of_values_passes_lint_and_renders(run, chart, tmp_path, values):
    (tmp_path / "values.yaml").write_text(yaml.dump(values))
    run("helm", "lint", "--strict", CHART, "--values", tmp_path / "values.yaml")
    objects = chart(values)
    assert pod(objects, "agent")["containers"][0]["image"] == pod(objects, "operator")["containers"][0]["image"]


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ("pins.enable=true", "enable"),
        ("agent.kubeletRoot=var/lib", "kubeletRoot"),
        ("agent.allowPaths={/}", "allowPaths"),
        ("operator.disruptionBudget=many", "disruptionBudget"),
        ("archive.retention=1y", "retention"),
    ],
)
def test_a_wrong_value_is_refused_by_name(run, setting, named):
    assert named in run("helm", "template", CHART, "--set", setting, fails=True)


def test_another_namespace_is_used_throughout(chart):
    assert names.DEFAULT_NAMESPACE not in yaml.dump(chart(EVERYTHING, namespace="elsewhere"))


@pytest.mark.parametrize(
    ("agent", "reads_log", "inspects_processes"),
    [
        ({}, True, True),
        ({"kernelLog": False}, False, True),
        ({"inspectProcesses": False}, True, False),
        ({"nvml": {"enabled": False}}, False, False),
    ],
)
def test_the_kernel_log_and_processes_are_read_only_with_privilege(chart, agent, reads_log, inspects_processes):
    objects = chart({"agent": agent})
    spec = pod(objects, "agent")
    arguments = spec["containers"][0]["args"]
    assert ("--kernel-log=" not in arguments) == reads_log
    assert spec.get("hostPID", False) == inspects_processes
    assert ("--proc-dir=/proc" if inspects_processes else "--proc-dir=") in arguments
    assert "/proc" not in host_mounts(objects)


def test_without_nvml_the_agent_has_no_privilege_and_few_mounts(chart):
    objects = chart(preset("unprivileged"))
    assert "hostPID" not in pod(objects, "agent")
    assert pod(objects, "agent")["containers"][0]["securityContext"] == {
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "readOnlyRootFilesystem": True,
    }
    assert host_mounts(objects) == {
        "/dev": ("/host/dev", False),
        "/sys": ("/host/sys", False),
        "/run/udev": ("/host/run/udev", False),
        "/var/lib/kubelet/device-plugins": ("/var/lib/kubelet/device-plugins", True),
        "/var/lib/kubelet/pod-resources": ("/var/lib/kubelet/pod-resources", False),
        "/var/lib/kubelet/plugins_registry": ("/var/lib/kubelet/plugins_registry", True),
        "/run/cdi": ("/run/cdi", True),
        "/var/lib/devledger": ("/var/lib/devledger", True),
    }


@pytest.mark.parametrize(
    ("nvml", "allowed", "expected"),
    [
        ({}, ["/opt/vc"], {"/usr", "/run/nvidia", "/opt/vc", "/etc/cdi", "/proc/driver"}),
        ({"hostPaths": ["/"]}, ["/opt/vc"], {"/"}),
        ({"enabled": False}, ["/opt/vc/", "/opt/vc/lib", "/opt/vcs", "/sys/class"], {"/opt/vc", "/opt/vcs"}),
        ({"hostPaths": ["/usr"]}, ["/usr/share", "/mnt/a: b", "/etc"], {"/usr", "/mnt/a: b", "/etc", "/proc/driver"}),
    ],
)
def test_further_host_directories_are_mounted_once_and_read_only(chart, nvml, allowed, expected):
    objects = chart({"agent": {"nvml": nvml, "allowPaths": allowed}})
    further = host_mounts(objects).items() - host_mounts(chart(preset("unprivileged"))).items()
    assert further == {(path, (f"/host{path}".rstrip("/"), False)) for path in expected}
    assert {f"--allow-path={path}" for path in allowed} <= set(pod(objects, "agent")["containers"][0]["args"])


def test_another_kubelet_root_moves_pod_resources_but_not_device_plugins(chart):
    objects = chart(preset("k0s"))
    assert "--kubelet-root=/var/lib/k0s/kubelet" in pod(objects, "agent")["containers"][0]["args"]
    assert {"/var/lib/k0s/kubelet/pod-resources", "/var/lib/kubelet/device-plugins"} <= host_mounts(objects).keys()


@pytest.mark.parametrize("component", ["operator", "archive"])
def test_the_deployments_are_not_root_and_cannot_write_their_image(chart, component):
    spec = pod(chart(EVERYTHING), component)
    assert spec["securityContext"]["runAsNonRoot"]
    assert spec["containers"][0]["securityContext"]["readOnlyRootFilesystem"]
    assert not any("hostPath" in volume for volume in spec["volumes"])


def test_the_archives_folder_holds_what_the_chart_adds_for_it(chart, kustomize):
    without, added = chart(AS_KUSTOMIZE | WITHOUT_ARCHIVE), kustomize("manifests/archive")
    assert without | added == chart(AS_KUSTOMIZE)
    assert not without.keys() & added.keys()


def test_the_default_install_has_the_archive_and_leaves_its_api_service_to_it(chart, kustomize):
    for objects in (chart(), kustomize("manifests"), kustomize("manifests/pins")):
        assert {f"Deployment/{archive.NAME}", f"PersistentVolumeClaim/{archive.NAME}"} <= objects.keys()
        assert f"APIService/{archive.API_SERVICE}" not in objects


def test_one_component_takes_the_archive_out_of_an_overlay(kustomize, tmp_path):
    folder = os.path.relpath(ROOT / "manifests", tmp_path)
    overlay = {"resources": [f"{folder}/pins"], "components": [f"{folder}/no-archive"]}
    (tmp_path / "kustomization.yaml").write_text(yaml.dump(overlay))
    assert kustomize(tmp_path).keys() == kustomize("manifests/pins").keys() - kustomize("manifests/archive").keys()


def test_every_way_to_uninstall_keeps_the_archives_data(chart, kustomize):
    objects = chart({"createNamespace": True})
    for name in (f"Namespace/{names.DEFAULT_NAMESPACE}", f"PersistentVolumeClaim/{archive.NAME}"):
        assert objects[name]["metadata"]["annotations"]["helm.sh/resource-policy"] == "keep"
    assert "persistentvolumes" not in yaml.dump(objects[f"ClusterRole/{archive.NAME}"])
    # kubectl heeds no annotation.
    assert f"--retain-claim={archive.NAME}" in pod(kustomize("manifests"), "archive")["containers"][0]["args"]


@pytest.mark.parametrize(("source", "name_field"), [("configMap", "name"), ("secret", "secretName")])
def test_another_ca_for_postgresql_is_mounted_where_pgsslrootcert_points(chart, source, name_field):
    values = {"databaseSecret": {"name": "db"}, "databaseCA": {source: "rds", "key": "bundle.pem"}}
    spec = pod(chart({"archive": values}), "archive")
    (container,) = spec["containers"]
    (volume,) = [volume for volume in spec["volumes"] if source in volume]
    (mount,) = [mount for mount in container["volumeMounts"] if mount["name"] == volume["name"]]
    (file,) = volume[source]["items"]

    assert (volume[source][name_field], file["key"]) == ("rds", "bundle.pem")
    assert {"name": "PGSSLROOTCERT", "value": f"{mount['mountPath']}/{file['path']}"} in container["env"]


def test_a_ca_from_two_sources_is_refused(run):
    setting = "archive.databaseCA.configMap=a,archive.databaseCA.secret=b"
    assert "not both" in run("helm", "template", CHART, "--set", setting, fails=True)


@pytest.mark.parametrize("component", ["operator", "archive"])
def test_on_openshift_the_deployments_fit_restricted_v2(chart, component):
    """That constraint assigns the user and the fsGroup from the namespace's range, and refuses a pod with others."""
    spec = pod(chart(preset("openshift")), component)
    assert spec["securityContext"] == {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}
    assert spec["containers"][0]["securityContext"] == {
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "readOnlyRootFilesystem": True,
    }
    for volume in spec["volumes"]:
        assert volume.keys() <= {"name", "emptyDir", "persistentVolumeClaim", "configMap", "secret"}


def test_on_openshift_only_the_agent_may_use_the_privileged_constraints(chart):
    objects = chart(preset("openshift"))
    assert objects.keys() - chart().keys() == {"Role/devledger-agent-scc", "RoleBinding/devledger-agent-scc"}
    (rule,) = objects["Role/devledger-agent-scc"]["rules"]
    (subject,) = objects["RoleBinding/devledger-agent-scc"]["subjects"]
    assert (rule["verbs"], rule["resourceNames"]) == (["use"], ["privileged"])
    assert subject["name"] == pod(objects, "agent")["serviceAccountName"]


@pytest.mark.parametrize(
    ("values", "claimed", "made", "secret"),
    [
        ({}, ["devledger-archive"], True, None),
        ({"volume": {"existingClaim": "mine"}}, ["mine"], False, None),
        ({"databaseSecret": {"name": "db"}}, [], False, {"secretKeyRef": {"name": "db", "key": "url"}}),
    ],
)
def test_the_archive_has_a_volume_or_a_secret_with_its_url(chart, values, claimed, made, secret):
    objects = chart({"archive": values})
    spec = pod(objects, "archive")
    assert [it["persistentVolumeClaim"]["claimName"] for it in spec["volumes"] if "emptyDir" not in it] == claimed
    assert ("PersistentVolumeClaim/devledger-archive" in objects) == made
    variables = {it["name"]: it.get("valueFrom") for it in spec["containers"][0]["env"]}
    assert variables.get("DEVLEDGER_DATABASE_URL") == secret


def test_the_webhook_is_found_under_the_names_that_the_operator_uses(chart):
    objects = chart({"pins": {"enabled": True}})
    webhooks = objects[f"MutatingWebhookConfiguration/{names.WEBHOOK_CONFIGURATION}"]["webhooks"]
    service = {"name": names.WEBHOOK_SERVICE, "namespace": names.DEFAULT_NAMESPACE, "port": 443}
    paths = (names.WEBHOOK_PATH, names.NODE_BINDING_WEBHOOK_PATH, names.DELETION_WEBHOOK_PATH)
    assert [webhook["clientConfig"] for webhook in webhooks] == [
        {"service": service | {"path": f"/{path}"}} for path in paths
    ]
    assert f"Service/{names.WEBHOOK_SERVICE}" in objects
