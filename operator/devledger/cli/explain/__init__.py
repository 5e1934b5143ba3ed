"""`devledger explain`, which shows where a pod would be placed, or why it cannot be.

command.py         the command line
pod_file.py        reads the pod of `-f`, which may be the template of a workload
inventory_file.py  reads the cluster state of `--inventories`
"""
