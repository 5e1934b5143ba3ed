"""The questions that the commands and the web UI ask about a cluster.

Each query returns a typed answer and prints nothing. Start with `query.py`, which defines queries, answers and gaps.

Queries about the present:
    devices.py, who.py    the devices with their holders, and the pods that use one device (`device_users.py`)
    free.py               free capacity; `free_in_namespace.py` gets it from the archive for a tenant
    idle.py               the holders that do no work; `idle_gaps.py` tells where they would not show
    explain.py            where a pod would be placed, or why it cannot be
    cordons.py            which device a user means to cordon or uncordon
    doctor.py             an installation's health, with `checks.py`, `budget.py`, `handlers.py` and `remedies.py`
    measuring.py          the part of `doctor` that says what each node can measure
    strangers.py          the part of `doctor` that names the processes on devices that they do not hold
    leftovers.py          what an uninstall leaves behind
    plan/                 what an edit of the configuration would change

Queries about the past:
    history.py, usage.py, suspects.py
    bill.py               the rows, the costs and the total of `usage`
    price_warnings.py     what a price list lacks, for `usage` and `idle`
    why.py                who is at fault for the failure of a pod or a Job
    describe.py           the whole life of one device; `device_identity.py` finds that device

Where the data comes from:
    reader.py             the API server, as far as the user may read it
    census.py             the present devices and holds, from inventories or bindings
    past.py               chooses the source of the past: `archive.py`, `recent.py` or `saved.py`
    saved_copies.py       merges the copies of a node that were saved at different times
    saved_inventories.py  keeps the latest inventory of each node in those files
    earlier_holds.py      the past of one device, for `who`

Shared rules:
    matching.py           which devices a name that the user typed stands for
    unknown_names.py      which name in a filter does not exist, and which names do
    pod_access.py         which devices a pod's security settings let it open
    reservations.py       which devices are reserved for pods that do not hold them yet
"""
