"""The `devledger` command, also installed as `kubectl-devledger`."""
