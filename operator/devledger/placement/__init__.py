"""Decides which node and which devices a pod gets, or why it waits. Nothing here does I/O or reads a clock.

A pod's *pin* is the annotations with which it chooses among devices. devledger *serves* a resource if it is that
resource's device plugin or DRA driver, and only then can it *steer* a pod to particular devices. A shared device is
offered several times, and each offer is a *replica*. A *holder* is a pod that has one. HAMi is a GPU scheduler whose
annotations are accepted as pins too, and whose wording shows in reasons such as `CardUuidMismatch`.

Start at `decide.decide_placements`. The modules, from the inputs to the result:

    What the pod wants
        pins              reads a pod's pin from its annotations
        spelling          finds misspelled annotation keys
        demand            what the containers request of one resource, and devices for all of them together
        node_constraints  the pod's node selector, affinity and tolerations
        other_gates       the gates of queues that the pod has to pass first
        workloads         the StatefulSet or Deployment whose devices the pod may take over
    What the nodes have
        nodes             a compact view of one node's inventory
        device_table      the device attributes that selectors read
        topology          islands of devices, and the links between them
        fleet             all nodes during one plan, grouped by their state
    Matching the two
        directory         resolves the IDs in a pin to devices
        rule              which devices a pin allows for each resource
        kept_devices      which of the devices that are kept for workloads a pod may take
        selection         chooses devices for one container
        resource_fit      whether a pod fits one resource on one node, and why not
        node_fit          the same for all of a pod's resources
        survey            sorts the nodes by whether a pin needs steering on them
    The result
        decision          Send, Release or Wait
        decide            a decision for each waiting pod
        hand_off          the affinity with which a pod is left to its scheduler
        waiting           the reason why a pod waits, and the devices to keep for it
        wait_messages     the text that explains that reason
        rollouts          finds a rolling update that waits for its own old pod
        claims            expresses a pin as a ResourceClaim
    For other callers
        admission         the pods that the webhook refuses or warns about
        selector_keys     finds the keys of a selector that no device has
        on_node           a pin as an agent evaluates it, with one node's devices
"""
