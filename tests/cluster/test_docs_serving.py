"""The manual's tasks for serving and sharing devices print what their pages show."""

import yaml

from tests.support.manual import PAGES, blocks, shell, transcript
from tests.support.pods import pod_manifest


def follow_task(cluster, page, file_names, folder):
    """Saves the page's YAML blocks under these names, and then runs its commands in the test's own namespace."""
    for file_name, text in zip(file_names, blocks(PAGES[page], "yaml"), strict=True):
        manifest = yaml.safe_load(text)
        if manifest["kind"] != "DeviceProfile":
            pod_spec = manifest["spec"].get("template", manifest)["spec"]
            # Unlike the page's `sleep`, the suite's own command reports what the container sees.
            pod_spec["containers"][0]["command"] = pod_manifest()["spec"]["containers"][0]["command"]
        (folder / file_name).write_text(yaml.safe_dump(manifest))

    kubectl_in_namespace = f'kubectl() {{ command kubectl -n {cluster.namespace} "$@"; }}'
    for command, shown in transcript(page):
        if command.startswith("devledger sandbox up"):
            continue  # The fixture has started the sandbox.
        assert shell(f"{kubectl_in_namespace}\n{command}", folder, cluster.sandbox.environment()) == shown, command


def test_a_pod_gets_a_device_from_the_profile(cluster, tmp_path):
    follow_task(cluster, "tasks/serve-devices.md", ["profile.yaml", "pod.yaml"], tmp_path)

    (pod,) = cluster.pods()
    assert pod.cards() == ["SIM-0"]
    assert pod.env("DEVLEDGER_EXAMPLE_COM_SIM_GPU_IDS") == "SIM-0"


def test_two_pods_share_the_memory_of_one_card(cluster, tmp_path):
    follow_task(cluster, "tasks/share-a-card-through-dra.md", ["profile.yaml", "inference.yaml"], tmp_path)

    assert [pod.env("DEVLEDGER_EXAMPLE_COM_SHARED_GPU_MEMORY_MIB") for pod in cluster.pods()] == ["20480", "20480"]
