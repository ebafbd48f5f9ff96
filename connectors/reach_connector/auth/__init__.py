"""Authentication with backends. A plugin is an `Auth` subclass, registered in the entry point group `reach.auth`."""

from reach_connector.auth.plugin import Auth, Credentials, find_plugin
from reach_connector.service.resources import Resources
from reach_connector.transport.request import Request

__all__ = ["Auth", "Credentials", "Request", "Resources", "find_plugin"]
