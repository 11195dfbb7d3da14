import os

import pytest


def require(condition, reason):
    """Skip where a user's machine lacks something; CI must have everything."""
    if not condition:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)
