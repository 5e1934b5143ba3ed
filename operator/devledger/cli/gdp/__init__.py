"""`devledger import-gdp`, which translates a configuration of generic-device-plugin into DeviceProfiles.

command.py        the command line
places.py         walks a file's mappings, including those of the files embedded in it
search.py         finds the installations of the plugin among them
devices.py        translates one of the plugin's devices into the groups of a resource
node_selector.py  works out on which nodes an installation runs
profiles.py       puts the DeviceProfiles together
"""
