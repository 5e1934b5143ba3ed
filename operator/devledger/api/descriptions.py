"""Whether the models read their fields' docstrings, which become the descriptions in the CRDs.

Reading them parses the models' source, and they then stay in memory. A program that shows none can turn this off before
it imports any model.
"""

enabled = True
