"""What child programs inherit of wheelmill's environment, and the secrets in it."""

import os
import re

CREDENTIALS = r"TWINE_PASSWORD|(GH|GITHUB)(_ENTERPRISE)?_TOKEN|ACTIONS_ID_TOKEN_REQUEST_TOKEN"


def inherited_env(*, only: str = ".+", without: str = "") -> dict[str, str]:
    """The variables whose whole names match the pattern `only`, and not `without`."""
    return {
        name: text
        for name, text in os.environ.items()
        if re.fullmatch(only, name) and not re.fullmatch(without, name)
    }


def redacted(text: str, *secrets: str) -> str:
    """Keep credentials out of whatever a tool or a server says back."""
    for secret in filter(None, (*secrets, *inherited_env(only=CREDENTIALS).values())):
        text = text.replace(secret, "***")
    return text
