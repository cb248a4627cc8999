"""Keep credentials out of whatever a tool or a server says back."""

import os

_VARIABLES = (
    "TWINE_PASSWORD",
    "GH_TOKEN",
    "GITHUB_TOKEN",
    "GH_ENTERPRISE_TOKEN",
    "GITHUB_ENTERPRISE_TOKEN",
    "ACTIONS_ID_TOKEN_REQUEST_TOKEN",
)


def redacted(text: str, *secrets: str) -> str:
    for secret in (*secrets, *(os.environ.get(name, "") for name in _VARIABLES)):
        if secret:
            text = text.replace(secret, "***")
    return text
