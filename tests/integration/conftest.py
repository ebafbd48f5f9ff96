from support.routing_fixtures import create_routing_client, routing_client, routing_service, run_admin_command

__all__ = ["create_routing_client", "routing_client", "routing_service", "run_admin_command"]
