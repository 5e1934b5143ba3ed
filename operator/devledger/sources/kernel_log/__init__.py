"""Reads the errors of devices from the kernel log. It lists no devices, so it is not in the table of sources.

file        Reads records from /dev/kmsg, or from a file or FIFO in its format.
records     Parses one record.
patterns    Tells whether a record is an error, of which kind, and of which device.
xids        Has the kinds of NVIDIA's Xid errors.
collector   Keeps the cursor, dates the errors, and folds their repeats.
"""
