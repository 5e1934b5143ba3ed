"""The state file on the host's disk, which lets a restarted agent serve while the API server is unreachable.

layout.py      the stored format
migrations.py  upgrades a file of an earlier version
convert.py     converts between a snapshot and the stored format
file.py        reads and replaces the file
saver.py       decides when to write
last_run.py    a second, small file that tells until when the node's pods were watched
"""
