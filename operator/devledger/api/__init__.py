"""The custom resources as pydantic models, and the names that make up devledger's public interface.

The CRDs and the API reference are generated from these models. A field's docstring is what `kubectl explain` shows.

    kinds.py       DeviceInventory, DeviceProfile, DeviceBinding and DeviceHistory
    spec.py        the spec of an inventory or a profile; merge.py combines several into the spec in force
    status.py      the status of an inventory; profile.py has that of a profile
    unheld.py      what an inventory says about processes that use a device without holding it
    cordon.py      DeviceCordon; blocking.py has what an agent reports to enforce one beside another plugin
    handler.py     DeviceHandler
    activity.py    what a pod has done with a device that it holds
    measuring.py   what a node can measure of the use of its devices
    archive.py     the archive's aggregated API
    core.py        the parts of Kubernetes' Pod and Node that devledger reads
    model.py       the base class of all models
    names.py       labels, annotations and object names; reasons.py and limits.py have the other constants
    documents.py   reads YAML and JSON files; errors.py words their validation errors
    dumps.py       reads a large file one object at a time, with cursors.py; packed.py keeps what was read small
    descriptions.py  whether the models read their fields' docstrings
    tables.py      the cells of a table, and CSV
    bundled.py     finds the CRDs, manifests and examples that ship with the code

`durations.py`, `quantities.py` and `selectors.py` handle Kubernetes' small value formats.
"""
