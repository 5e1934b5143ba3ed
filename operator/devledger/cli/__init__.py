"""The `devledger` command, also installed as `kubectl-devledger`.

Each command has a module that is named after it. It checks the flags, runs a query from `devledger.queries` and prints
the answer. The docstring of a command's function is its help text. The other modules are shared:

    app.py              the table of commands, and the exit status for each kind of error
    connection.py       kubectl's flags, and the connection to the cluster
    device_argument.py  the ID argument, and its shell completion
    past.py             the flags of the commands that ask about the past
    price_file.py       the file of `--prices`
    name_check.py       the message for a namespace or node that does not exist
    select_flag.py      the `--select` flag
    output.py           tables, CSV, JSON and YAML, and messages on standard error
    yaml_text.py        YAML that every parser reads the same way
    spec_files.py       the spec files of `discover` and `plan`

Many imports in this package are inside functions, so that commands start quickly. `--help` and shell completion load
every command's module, and must not pay for pydantic, aiohttp, asyncio or the queries. So a module imports at its top
only what declaring its flags needs, and the rest when the command runs.
"""
