"""The platform's rules and state machines. They perform no I/O: time and ids are arguments."""
