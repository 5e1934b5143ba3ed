"""Finds the physical device behind an ID that another device plugin gave the kubelet.

Each plugin spells its kubelet IDs in its own way. To support one more, write an `IdScheme` and add it to `ID_SCHEMES`.

    scheme.py        `IdScheme`, the interface
    table.py         `ID_SCHEMES`, the implementations in the order in which they are tried
    resolve.py       `Resolver`, which walks the table, and which the rest of the ledger calls
    node_devices.py  the node's devices, indexed for the schemes

    functions.py     the schemes that name a PCI function: SR-IOV, AMD, Intel and KubeVirt
    gpus.py          the schemes that name one of NVIDIA's GPUs: NVIDIA's own and GKE's
    gdp.py           generic-device-plugin's scheme, whose hashes `gdp_hashes.py` reverses
    hami.py          HAMi's placeholders, and the pod annotation that names the real GPUs
    volcano.py       the names under which Volcano uses HAMi's format
    amounts.py       the resources whose IDs measure memory or computing time, and are no devices
    aliyun.py        Alibaba Cloud's gpushare, whose IDs measure memory, and the annotation that names the real GPU
    dra.py           the devices of other DRA drivers, which ResourceSlices describe
"""
