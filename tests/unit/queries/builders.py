"""Asks the queries that read a cluster, with one in memory."""

import asyncio

from devledger.cluster import kinds
from devledger.queries.reader import Reader
from tests.support.memory_client import MemoryClient


def ask(query, inventories=(), histories=()):
    """Objects are given as models."""
    client = MemoryClient()
    for kind, objects in ((kinds.INVENTORIES, inventories), (kinds.HISTORIES, histories)):
        for obj in objects:
            client.put(kind, obj.to_json())
    return asyncio.run(query.answer(Reader(client)))
