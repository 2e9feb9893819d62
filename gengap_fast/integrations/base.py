"""What the callbacks share."""

import inspect
from collections.abc import Mapping
from typing import Any

from gengap_fast.common.messages import Refusal, require_flag
from gengap_fast.training.monitor import Monitor

Track = Mapping[str, Any] | None


def checked_options(options: dict[str, Any]) -> dict[str, Any]:
    """Checks options against `Monitor`'s signature, so a typo fails before training starts."""
    try:
        inspect.signature(Monitor).bind(None, None, **options)
    except TypeError as error:
        raise Refusal(f"MonitorCallback takes the keyword options of Monitor: {error}.") from None
    return options


def checked_track(track: Any) -> Track:
    """The keywords of `Monitor.track`, or None for no tracking."""
    if not isinstance(track, Mapping):
        return {} if require_flag("track", track) else None
    try:
        inspect.signature(Monitor.track).bind(None, None, **track)
    except TypeError as error:
        raise Refusal(f"track is True, or a dict of Monitor.track's keywords: {error}.") from None
    return track
