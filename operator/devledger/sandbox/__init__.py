"""A throwaway Kubernetes cluster for the demo, the tests and the benchmarks.

It runs the real control plane as plain processes, with all of their files in one folder. With root, its nodes are real
kubelets inside Linux namespaces that keep them away from the host. Without root, its nodes are simulated.

For a user of the sandbox:
    lifecycle       starts, finds and stops one; begin here
    options         what can be asked for, and what a running one records about itself
    cluster, nodes, processes
                    handles on a running sandbox and its parts
    api             requests to its API server, through the `kubernetes` package (`dynamic_client`)
    inside          what a container saw of its devices
    kernel_log      a node's own kernel log, in which a device can be given an error
    hardware        fails a device, pulls it, and plugs it in again
    demo            the guided tour

The steps of a start:
    host, programs  check what the host allows, and download the binaries
    credentials, image
                    write the certificates and the one container image
    control_plane, kubelets, installation
                    start Kubernetes, the nodes and devledger

The processes that hold it together:
    supervisor      the parent of all others; `control` is its protocol, and `relay` its port forwarder
    janitor         cleans up once the supervisor is gone
    namespaces      sets up the Linux namespaces, and keeps them alive; `cgroups` and `kernel` help with isolation
    simulated       the stand-in for a kubelet
"""
