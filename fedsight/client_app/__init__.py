"""The ClientApp: what runs at a site."""

from fedsight.client_app.main import app

__all__ = ["app"]
