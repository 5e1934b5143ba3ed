"""The archive: keeps holds and hardware changes in a database, and serves them as an aggregated API.

    copier ──► store/ ◄── answers ◄── router ◄── front_door ◄── the API server

main         starts the tasks, the probes and the metrics
settings     the flags
copier       watches the histories and inventories, writes them to the store, and prunes old rows
front_door   the TLS listener, which admits only the API server
router       finds the resource for a request, and confines a tenant to its namespace
question     parses a request's parameters
resources    the table of kinds that are served
answers      computes the list of each kind
free         counts free devices, from the live inventories
wire         Kubernetes' response formats
store/       the database
"""
