"""The bodies and the signature of a webhook's requests. This module is pure."""

import base64
import hmac
import html
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from devledger.api.model import Json, format_time
from devledger.reactions.handlers.message import Message

_MAX_HOLDERS_IN_SLACK = 10


def render_cloud_event(message: Message) -> Json:
    """Returns a CloudEvent in the structured JSON format."""
    event: Json = {
        "specversion": "1.0",
        "id": message.id,
        "source": f"/devledger/nodes/{message.node}",
        "type": f"io.devledger.{message.change}",
    }
    if message.device:  # The entry for lost changes names no device, and CloudEvents forbids an empty subject.
        event["subject"] = message.device
    event["time"] = format_time(message.time)
    event["datacontenttype"] = "application/json"
    event["data"] = message.model_dump(mode="json")
    return event


def render_slack_message(message: Message) -> Json:
    """Returns plain text for one of Slack's incoming webhooks. A device's name cannot add lines, links or mentions."""
    lines = [f"{message.change} on {message.node}: {message.message}"]
    if message.device:
        model = f" ({message.model})" if message.model else ""
        lines.append(f"Device: {message.device}{model}")
    if holders := _list_holders(message.holders):
        lines.append(f"Held by: {holders}")
    text = "\n".join(_collapse_whitespace(line) for line in lines)
    # Links and mentions are written in <…>, which Slack interprets even with its markup turned off.
    return {"text": html.escape(text, quote=False), "mrkdwn": False, "parse": "none", "unfurl_links": False}


def _list_holders(holders: Sequence[str]) -> str:
    text = ", ".join(holders[:_MAX_HOLDERS_IN_SLACK])
    if len(holders) > _MAX_HOLDERS_IN_SLACK:
        text += f" and {len(holders) - _MAX_HOLDERS_IN_SLACK} more"
    return text


def _collapse_whitespace(text: str) -> str:
    return " ".join(text.split())


class BodyFormat(NamedTuple):
    content_type: str
    render: Callable[[Message], Json]


BODY_FORMATS: Mapping[str, BodyFormat] = {
    "CloudEvents": BodyFormat("application/cloudevents+json", render_cloud_event),
    "Slack": BodyFormat("application/json", render_slack_message),
}
"""The formats, by the value of a handler's `webhook.format`."""


def sign_request(key: bytes, message_id: str, timestamp: int, body: bytes) -> str:
    """Returns the value of the `webhook-signature` header, as Standard Webhooks specifies it."""
    signed_content = f"{message_id}.{timestamp}.".encode() + body
    digest = hmac.digest(key, signed_content, "sha256")
    return "v1," + base64.b64encode(digest).decode()
