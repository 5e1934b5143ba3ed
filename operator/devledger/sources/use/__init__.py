"""Reads what really uses the node's devices. `devices/use.py` has the types of a reading.

sampler       Takes one reading of all devices, and gives up on a reader that hangs.
targets       Decides how each device is read, and finds its files.
identify      Finds the process behind a PID, without blaming one that got the PID later.
nvml          Asks NVML about NVIDIA's GPUs, and `nvml_answers` interprets what it says.
open_files    Finds the processes that have the other devices' files open.
files         Reads those devices. It leaves the GPUs of AMD and Intel to `drm`.
drm           Computes a GPU's use from its clients' counters (`fdinfo`) and its files in sysfs (`drm_sysfs`).
"""
