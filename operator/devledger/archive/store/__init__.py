"""The archive's database. SQLite and PostgreSQL get the same statements, apart from a few that are marked.

store        `Store`, the interface that the rest of the archive uses
database     connections, transactions and errors; it also runs `migrations/`
schema       the tables and indexes
rows         converts between a `HoldRecord` and its rows
devices      keeps the rows of one node's devices and their hardware IDs
copying      writes what a DeviceHistory or a DeviceInventory says
cursor       decides which holds of a history are new, and whether any were missed
adjusting    keeps what is taken off the uses of shared devices
listing      keeps which devices each inventory has listed, and their details
retention    deletes old rows
selecting    turns a `Filter` into SQL conditions
reading      the queries
known_names  the namespaces, nodes, resources and models that there are holds of
billing      the query for usage, with `tick_sums`, `idle_sums`, `arithmetic` and `unheld`
"""
