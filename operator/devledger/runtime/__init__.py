"""What every long-running process of devledger needs.

settings.py  flags and DEVLEDGER_* variables
logs.py      logging to standard error
probes.py    the HTTP port for health probes and metrics
process.py   running until a signal or a failure
startup.py   tuning that must happen before the main imports
clock.py     time as an argument
"""
