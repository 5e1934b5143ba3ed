"""The reactions that users define as DeviceHandlers.

A handler has up to three actions: a webhook, a Job and a cordon. Each action is a reaction of its own, with its own
queue and its own cursor in a node's changes, so a dead receiver does not hold up the same handler's cordon.

A `Delivery` is that reaction, and a `Channel` is the part in which the three actions differ. The runner's `Action` is
something smaller than a handler's action: here it is the delivery of one message.

    delivery.py   the reaction: plans the messages, retries them and counts the outcomes
    selection.py  which changes a handler gets, and when
    message.py    what a handler is told of a change
    channel.py    the interface of an action, which these three implement:
    webhook.py    posts the message to a receiver, in one of the formats of formats.py
    job.py        starts a Job on the node
    cordon.py     cordons the device

`controller/handlers/` builds these from the DeviceHandler objects, and writes their status.
"""
