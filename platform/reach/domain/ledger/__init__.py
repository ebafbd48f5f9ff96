"""The ledger's entries and their state machine, without I/O."""
