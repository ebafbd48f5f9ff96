"""Who makes a request to the hub, what they may do, and which services they see."""
