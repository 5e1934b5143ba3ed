"""What the operator does about a node's hardware changes and faults.

A reaction is a pure function from the facts of one node to a list of actions. One runner applies the actions of all
reactions, and owns the retries, the disruption budget and the record of which changes have been handled.

A row is an entry of an inventory's `status.devices`. A GPU that is in several resources has a row in each. A hold is an
entry of `status.assignments`: the devices of one resource that a container has.

    reaction.py      the interfaces: Reaction and Action
    facts.py         what a reaction knows of a node, and how far that can be trusted
    expectations.py  compares a node's devices with its `expect`
    event.py         the reaction that posts an Event for each change
    taint.py         the reaction that taints a node that lacks expected devices
    evict.py         the reaction that evicts the pods that hold a failed device
    handlers/        the reactions that users define as DeviceHandlers
    runner.py        applies the actions
    budget.py        limits how many nodes and devices are disrupted at once
    charges.py       reads from the cluster what counts against the budget
    held_back.py     writes what the budget holds back to the inventories
    cursors.py       records how far each reaction has come in a node's changes
    state.py         what the runner needs of the operator's caches
    timed_queue.py   a work queue that can also add a name later
"""
