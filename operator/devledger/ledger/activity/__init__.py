"""Adds up what each pod does with the devices that it holds, and tells when it has left one idle.

    intervals.py   what one reading says about one holder of one device
    tally.py       adds those intervals up, and decides what the assignment shows of them
    accounts.py    keeps a tally for each device of each live hold, from its start, over restarts, to its end
    notices.py     the change `HoldIdle`, once for each idle period

The tallies change with every reading, so they are kept beside the holds and not in them. A hold changes only when a
device becomes idle or stops being so, and when the hold ends. Only then is there anything to write to the API server.
"""
