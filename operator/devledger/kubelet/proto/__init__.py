"""The parts of the kubelet's gRPC interfaces that devledger uses. `make generate` builds the stubs."""
