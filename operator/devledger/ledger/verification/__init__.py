"""Tells whether a container really has the files of the devices that the kubelet gave it.

The agent's container observer asks `checks` what to look for, and reports in `Observations.inspections` what it found.

checks      Lists the files that a hold's running container should have.
verdicts    Turns an inspection into the hold's `verified`, and into the finding `DeviceNotInContainer`.
causes      Names the likely cause of a missing file, with its remedy.
"""
