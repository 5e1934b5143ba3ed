"""Finds the strangers: pods and host programs that use a device without holding it.

allowances.py    the monitors and daemons that may use any device, and the files that are meant for everyone
sightings.py     the processes of one reading that have no right to their device
tracker.py       turns sightings into the inventory's `unheldUses`, which change only rarely
disturbances.py  tells the holders of a device that a stranger is on it, but not who
notices.py       builds the change `UnheldUse`
step.py          does all of this once for each reading
"""
