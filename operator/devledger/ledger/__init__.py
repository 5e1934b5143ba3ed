"""The agent's logic: which devices a node has, which pod holds each, and what may be handed out next.

The package is pure. It reads no file, socket or clock. The agent collects `Observations` and calls `advance`, which
turns one frozen `NodeSnapshot` into the next. Whatever has not changed stays the same object from step to step, so
`is` and `id()` are cheap ways to skip work, here and in the rest of the agent.

Three words recur. An *allocation* is the kubelet's record that a container has certain IDs. A *hold* is devledger's
record of the same, joined with the pod and the physical devices. An *offer* is a device that devledger itself serves.

What a step reads and returns:

    observations.py      `Observations`: the state of the host, the kubelet and the cluster, and the events since
    configuration.py     the spec in force, merged from the inventory and the profiles
    inquiry.py           how a step asks about files on the host without reading them
    snapshot.py          `NodeSnapshot`, the result
    holds.py             `Hold`
    lifecycle.py         `Ledger`, all of the node's holds
    ended_holds.py       the ended ones, with caches that last from step to step

One step of `advance` (advance.py), in order:

1. Apply the events, such as "the history has recorded these holds", to the ledger.
2. Begin a hold for each new allocation whose pod is known.
       arrivals.py          joins allocations with pods, and remembers those whose pod is not known yet
       claims.py            turns DRA claims on devledger's devices into allocations
       borrowing.py         gives holds to the pods that share a GPU through KAI Scheduler
       unseen.py            holds for pods that ran while no agent did, and whose allocations are lost
       slice_names.py       marks a claim's device as unknown if its name may have changed since the pod's start
3. End the holds of pods that have finished or are gone (lifecycle.py).
4. Index the node's devices (device_index.py).
       offers.py            the devices that devledger serves, and their kubelet IDs
       twins.py             those that are held through another resource, and so are withheld
       observed_plugins.py  the devices that other plugins serve
       observed_drivers.py  the devices that other DRA drivers serve
       taint_rules.py       the devices that DeviceTaintRules select
       plugin_ids/          finds the physical device behind another plugin's ID
       missing.py           the devices that have vanished
       flapping.py          the devices that keep coming and going
       rows.py              all of these as the rows of the inventory
5. Evaluate each live hold.
       findings.py          its devices, their faults, and whether the pod's pin is satisfied
       verification/        whether its container really has the devices' files
       conflicts.py         whether another pod has the same device
       crowding.py          whether a shared device has room for its claim
6. Put the kernel log's errors on their holds (device_errors/). If one makes a device unhealthy, repeat 4 and 5.
   Add up the work and the idle time of each hold (activity/).
   Find the processes on devices that they do not hold (strangers/).
       attribution.py       tells whose a process is, with pod_directory.py
7. Forget the ended holds that nobody needs any more (lifecycle.py).
8. Compute what the kubelet may hand out (offers.py) and what the scheduler may allocate (pool.py).
       retests.py           the cordoned devices that are offered to their test pods

What is derived from a snapshot afterwards:

    report.py            the agent's part of the inventory's status
    shown.py             which holds and IDs that status has room for
    changes.py           the status's log of hardware changes
    measuring.py         the status's report of what the node can measure
    dra_problems.py      the status's problems that concern DRA
    admin_access.py      the status's list of containers with admin access
    blocking.py          the status's report of cordoned devices that others serve, and of their blocker pods
    portions.py          which devices the environment variables of a DRA container name
"""
