"""Admits pinned pods, and brings them to their devices. `devledger.placement` decides which devices those are.

A pinned pod first passes the webhook. For a resource that is served through DRA, its limit becomes a reference to a
claim, which the pin scheduler then creates. For any other resource it gets a scheduling gate, which the pin scheduler
lifts once it has reserved devices on a node.

A *binding* here is the pod's DeviceBinding, which says why the pod waits, and not Kubernetes' Binding to a node. "The
scheduler" alone is the pod's Kubernetes scheduler, which still binds every pod. The pin scheduler binds none.

    At creation
        webhook          reads what admission needs from the cluster
        rewrite          chooses between a claim and a gate, and edits the pod (pure)
        quota            refuses a claim that would get around a ResourceQuota (pure)
        queues           refuses a claim that Kueue or KAI Scheduler would never admit (pure)
    While the pod waits
        pin_scheduler    the loop that writes claims, reservations, gates and Pending bindings
        plan             what that loop is to write (pure)
        scheduling_gate  the patch that lifts a gate (pure)
        nominations      makes the scheduler keep room on a node for a gated pod
        node_traffic     whether pods that start or end on a node are in the way of lifting a gate
        node_capacity    whether a node has the CPU and memory for a pod (pure)
        neighbours       whether other pods keep a pod off a node (pure)
        neighbour_check  reads the pods that this needs
        node_exclusions  the nodes that a pod is kept off for a while (pure)
        node_labeller    the Node labels that keep a pod off wrong devices once it is handed off to the scheduler
        claims           creates and replaces a pod's ResourceClaim
    When pods of a lower priority hold its devices
        preemptions      reads the nodes on which the pod might preempt
        victims          chooses the pods to preempt on one node (pure)
        evictions        marks and evicts the victims
    While a workload's pod is replaced
        keeper           the loop that keeps the workload's devices for its next pod
        keeps            which devices are kept, and until when (pure)
        stand_ins        the pods that keep the room with the scheduler (pure)
    When the scheduler binds the pod
        node_binding     lets Kubernetes' Binding repeat the pod's pin, as Volcano's does (pure)
    Caches
        pods             the pinned pods that have not started
        views            each node as placement sees it
"""
