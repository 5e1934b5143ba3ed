"""Brings a shared sandbox back to the state in which the next test expects it."""

import json
import signal

from devledger.api import names
from devledger.sandbox import installation
from devledger.sandbox.nodes import STATE_DIR
from devledger.sandbox.processes import read_statuses
from tests.support.waiting import eventually, until_passes


def _has_claim(pod):
    return pod["spec"].get("resourceClaims") or pod["status"].get("extendedResourceClaimStatus")


class Baseline:
    """Made before a test; `restore` undoes what the test has changed since."""

    def __init__(self, sandbox):
        self._sandbox = sandbox
        self._api = sandbox.api
        self._processes = read_statuses(sandbox.folder)
        self._nodes = {node.name: self._api.get("nodes", node.name) for node in sandbox.nodes}
        self._log_sizes = {log: log.stat().st_size for log in (sandbox.folder / "logs").iterdir()}

    def new_logs(self, lines=40):
        """The end of what devledger and the nodes' programs have logged since, by process."""
        logs = {}
        for log in sorted((self._sandbox.folder / "logs").iterdir()):
            with log.open("rb") as file:
                file.seek(self._log_sizes.get(log, 0))
                new = file.read().decode(errors="replace").splitlines()
            if log.stem.endswith("kubelet"):
                new = [line for line in new if not line.startswith("I")][-10:]
            if new and not log.stem.endswith(("containerd", "etcd", "api-server", "scheduler", "controller-manager")):
                logs[log.stem] = "\n".join(line[:600] for line in new[-lines:])
        return logs

    def _restore_processes(self):
        sandbox = self._sandbox
        components = {each.name: each for each in (*sandbox.operators, *(node.agent for node in sandbox.nodes))}
        disturbed = []
        for name, status in read_statuses(sandbox.folder).items():
            if name not in self._processes:
                continue
            process = components.get(name) or sandbox.process(name)
            process.send(signal.SIGCONT)
            if status.altered:
                process.restart(force=True)
            elif status.pid is None:
                process.start()
            if status.altered or status.pid != self._processes[name].pid:
                disturbed.append(name)
        eventually(self._api.ready, 60)
        return [components[name] for name in disturbed if name in components]

    def _remove_pods(self, cluster):
        for namespace in cluster.namespaces:
            for kind in ("jobs", "deployments", "replicasets", "statefulsets", "daemonsets"):
                self._api.delete(kind, None, namespace)

        def no_pod_is_left():
            left = [pod for namespace in cluster.namespaces for pod in self._api.items("pods", namespace)]
            # The kubelet frees a deleted pod's devices at once, but gives a claim back only while its driver answers.
            grace = 1 if cluster.real and any(map(_has_claim, left)) else 0
            for namespace in {pod["metadata"]["namespace"] for pod in left}:
                self._api.delete("pods", None, namespace, grace=grace)
            assert not [pod["metadata"]["name"] for pod in left]

        until_passes(no_pod_is_left, 90)

    def _remove_claims(self, namespace):
        """They would go with the namespace, seconds later, and the scheduler retries no pod for a deleted claim."""

        def no_claim_is_left():
            self._api.delete("resourceclaims", None, namespace)
            assert not self._api.items("resourceclaims", namespace)

        if self._api.offers("resource.k8s.io"):
            until_passes(no_claim_is_left)

    def _restore_node(self, node):
        before, now = self._nodes[node.name], eventually(lambda: self._api.get("nodes", node.name))
        labels = dict.fromkeys(now["metadata"]["labels"]) | before["metadata"]["labels"]
        patch = {"metadata": {"labels": labels}, "spec": {"taints": None, "unschedulable": None}}
        self._api.patch("nodes", node.name, patch)
        node.reset_cards()
        if now["metadata"]["uid"] != before["metadata"]["uid"] and node.agent.name in self._processes:
            installation.renew_agent_token(self._api, node)
            node.agent.restart(force=True)

    def _find_nodes_with_failed_runs(self):
        """Their agents would give the next test's pods other cards than the first ones."""
        nodes = set()
        for node in self._sandbox.nodes:
            inventory = self._api.get("deviceinventories", node.name) if node.agent.name in self._processes else None
            resources = (inventory or {}).get("status", {}).get("resources", ())
            if any(resource.get("lastRunFailed") for resource in resources):
                nodes.add(node)
        return nodes

    def _reset_agent(self, cluster, node, *, has_failed_runs, has_had_plugin):
        if has_failed_runs:  # The new agent would adopt the failed holds that the inventory still shows.
            generation = cluster.inventory(node).metadata.generation
            cluster.wait_for_inventory(node, lambda status: status.observed_generation == generation)
        node.agent.stop()
        state_file = node.path(f"{STATE_DIR}/state.json")
        if has_had_plugin:
            # An agent remembers the devices of a plugin that has left, and reports its silence a minute later.
            state_file.unlink(missing_ok=True)
            node.path(f"{STATE_DIR}/history.json").unlink(missing_ok=True)
        elif state_file.exists():
            # Without the rest of its state, it would take its own leftovers in the checkpoint for another plugin's.
            state_file.write_text(json.dumps(json.loads(state_file.read_text()) | {"holds": []}))
        node.agent.start()

    def _remove_specs(self):
        self._api.delete("deviceprofiles", None)
        self._api.delete("devicecordons", None)
        for inventory in self._api.items("deviceinventories"):
            name = inventory["metadata"]["name"]
            if name not in self._nodes:
                self._api.delete("deviceinventories", name)
            elif inventory.get("spec"):
                self._api.patch("deviceinventories", name, [{"op": "remove", "path": "/spec"}], how="json")

    def _wait_until_idle(self, cluster, node):
        def offers_nothing():
            allocatable = self._api.get("nodes", node.name)["status"]["allocatable"]
            assert not [
                name for name, count in allocatable.items() if names.is_extended_resource(name) and count != "0"
            ]

        if node.agent.name in self._processes:
            generation = cluster.inventory(node).metadata.generation
            cluster.wait_for_inventory(
                node,
                lambda status: (
                    status.observed_generation == generation
                    and not status.profiles
                    and not status.blocking
                    # A restarted agent counts the checkpoint's deleted pods as holders for a few seconds.
                    and not any(row.cordoned or row.withheld for row in status.devices)
                    and not {plugin.resource for _, plugin in cluster.plugins}
                    & {row.resource for row in status.devices}
                    and all(each.ended_at for each in status.assignments)
                    # Or the Events of this test's last changes would be posted during the next.
                    and all(each.sequence <= (status.handled_sequence or 0) for each in status.changes)
                ),
            )
        until_passes(offers_nothing)

    def restore(self, cluster):
        sandbox = self._sandbox
        disturbed = self._restore_processes()
        self._remove_pods(cluster)
        for namespace in cluster.namespaces:
            self._remove_claims(namespace)
            self._api.delete("namespaces", namespace)
        for node, plugin in cluster.plugins:
            if plugin.process.pid:  # The kubelet rewrites its checkpoint for an empty list, but not for a hang-up.
                plugin.configure(devices={})
                cluster.wait_for_allocatable(node, 0, plugin.resource)
        # Only now: a pod with a claim ends only while its driver answers.
        for name in read_statuses(sandbox.folder).keys() - self._processes.keys():
            sandbox.process(name).forget()
        for driver in cluster.dra_drivers:
            driver.socket.unlink()
        for made in reversed(cluster.made):
            self._api.delete(made["kind"], made["metadata"]["name"], made["metadata"].get("namespace"), grace=0)
        nodes_with_failures = self._find_nodes_with_failed_runs()
        self._remove_specs()
        for node in sandbox.nodes:
            self._restore_node(node)
        nodes_with_plugins = {node for node, _ in cluster.plugins if node.agent.name in self._processes}
        for node in nodes_with_failures | nodes_with_plugins:
            self._reset_agent(
                cluster, node, has_failed_runs=node in nodes_with_failures, has_had_plugin=node in nodes_with_plugins
            )
            disturbed.append(node.agent)
        for component in disturbed:
            component.wait_until_ready()
        for node in sandbox.nodes:
            self._wait_until_idle(cluster, node)
        for namespace in ("default", *cluster.namespaces):
            self._api.delete("events", None, namespace)
