"""The `nvml` source, for NVIDIA's GPUs and their MIG devices.

    source      Matches a group against the latest reading.
    reading     Takes a reading. It uses `probe` to run `child`, the only process that loads NVML.
    child_use   The child's questions about what uses a GPU, for `sources/use/`.
    driver      Finds NVML's library on the host.
    rows        Turns NVML's answers into devices, and `links` works out which GPUs are near each other.
    unlisted    Finds the GPUs that are on the PCI bus although NVML does not list them.
    injection   Decides how a container gets a GPU, whose device nodes `nodes` finds.
    cdi         Finds each GPU's CDI name, in those of the specs from `cdi_specs` that agree with the host.
    runtimes    Tells whether the container runtime is sure to act on such a name.

The child process imports this file and those of its parent packages, so they must not import anything.
"""
