"""Tests a cordoned device, and lifts its cordon once the test has passed often enough.

A cordon's `spec.test` is a *request*. Each Job that is made for it is a *run*, and has an entry in `status.tests`.

- `plan.py` decides what a request needs next.
- `job.py` builds a run's Job, and `claim.py` its claim on a device that is served through DRA.
- `judge.py` decides from the Job, its pod and the pod's binding how a run has ended.
- `tester.py` reads and writes all of these.
"""
