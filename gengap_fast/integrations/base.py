"""What the callbacks share."""

import inspect
from typing import Any

from gengap_fast.common.messages import Refusal
from gengap_fast.training.monitor import Monitor


def checked_options(options: dict[str, Any]) -> dict[str, Any]:
    """Checks options against `Monitor`'s signature, so a typo fails before training starts."""
    try:
        inspect.signature(Monitor).bind(None, None, **options)
    except TypeError as error:
        raise Refusal(f"MonitorCallback takes the keyword options of Monitor: {error}.") from None
    return options
