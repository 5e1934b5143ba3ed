"""The bodies and headers of a webhook's requests. Pure."""

import base64
import hmac
import html

from devledger.api.model import Json, format_time
from devledger.reactions.handlers.message import Message

_HOLDERS_NAMED = 10


def cloud_event(message: Message) -> Json:
    return {
        "specversion": "1.0",
        "id": message.id,
        "source": f"/devledger/nodes/{message.node}",
        "type": f"io.devledger.{message.change}",
        **({"subject": message.device} if message.device else {}),
        "time": format_time(message.time),
        "datacontenttype": "application/json",
        "data": message.model_dump(mode="json"),
    }


def slack(message: Message) -> Json:
    holders, more = ", ".join(message.holders[:_HOLDERS_NAMED]), len(message.holders) - _HOLDERS_NAMED
    lines = (
        f"{message.change} on {message.node}: {message.message}",
        message.device and f"Device: {message.device}{f' ({message.model})' if message.model else ''}",
        holders and f"Held by: {holders}{f' and {more} more' if more > 0 else ''}",
    )
    text = "\n".join(" ".join(line.split()) for line in lines if line)
    # Links and mentions are written in <…>, which Slack reads even with its markup off.
    return {"text": html.escape(text, quote=False), "mrkdwn": False, "parse": "none", "unfurl_links": False}


FORMATS = {"CloudEvents": ("application/cloudevents+json", cloud_event), "Slack": ("application/json", slack)}


def signature(key: bytes, message_id: str, timestamp: int, body: bytes) -> str:
    """As Standard Webhooks specifies it."""
    return "v1," + base64.b64encode(hmac.digest(key, f"{message_id}.{timestamp}.".encode() + body, "sha256")).decode()
