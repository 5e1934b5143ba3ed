"""Ties the errors in the kernel log to devices and holds, and decides for how long they make a device unhealthy.

journal.py   `ErrorJournal`, what the node remembers of errors, and the step that updates it; start here
places.py    finds the devices that an error concerns
faults.py    the hardware errors that are still in effect
on_holds.py  puts errors on the holds that they concern
health.py    notes on a hold how the health of its devices changes, and whether the log is read meanwhile
"""
