"""Serves devices as the DRA driver devledger.io: slices for the scheduler, and prepared claims for the kubelet.

frontend.py   starts the driver once the node needs it, and connects the other parts
slices.py     builds the ResourceSlices that the node should have
publisher.py  writes them to the API server
preparer.py   prepares claims, and keeps their CDI specs up to date
"""
