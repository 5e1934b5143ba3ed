"""Pure functions and models for the past: which pod held which device, how that ended, and what follows from it.

Recording:
    outcomes     decides how a hold ended
    buffer       adds ended holds and hardware changes to a node's DeviceHistory
    cordon_log   keeps the cordons and tests in a DeviceHistory, and reads them as changes
    label_keys   tracks since when a node's holds keep each pod label
    rollback     repairs a DeviceHistory that was restored from a backup

Reading:
    records      the read model, `HoldRecord`
    merge        builds records from assignments
    errors       joins the device errors of a pod's assignments
    activity     joins what a pod's assignments say of its work, idle time, memory and energy
    use_activity puts those measurements on a record's uses
    bindings     reads a DeviceBinding as assignments
    stored       opens data that was stored before 0.2.0
    tenures      tells which card a change from before 0.2.0 is about
    owners       derives workloads and job families from names

Querying:
    filters      selects records, and `parsing` reads the parts of a filter from a user's text
    known_names  the names that a filter can ask for
    prices       turns device time into money
    tier         the interface that the in-memory tier (`recent`) and the archive both implement

Billing:
    usage        a bill's question and answer, and the tally that adds it up in `ticks`; start here
    shares       what fraction of a device a container has, and which pods are exempt
    sharing      divides a device among the pods that hold it at the same time
    idle_time    how much of a use was idle within a period
    presence     when each device was in its node, for the unheld hours
    recent_usage the in-memory tier's bill

Explaining a failure:
    why/         tells whether the hardware, the workload or the cluster is at fault
    life         tells one device's whole life

Finding a bad device or node:
    suspects     ranks the hardware; start here
    trials       the ranking's input and output
    hardware     the devices and nodes, with the counts of their holds
    runs         turns holds into runs: it judges restarts, merges gangs and drops retries
    expectation  estimates how likely each run was to fail on sound hardware
    evidence     scores one device or node
    explanation  puts a score into words
"""
