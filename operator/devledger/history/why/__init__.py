"""Tells why a pod, or the pods of one owner, failed: the hardware, the workload or the cluster.

case       the input, and the `Diagnosis` that is the output
verdict    weighs the evidence; start here
failures   which pods failed, when, and which of them failed first
trouble    what a pod's devices logged, and whether that can explain a failure
alike      whether the workload fails in the same way on whichever device it gets
sentences  puts the evidence into words
advice     the commands to run next
subject    picks the pods that a name stands for, since names are reused
"""
