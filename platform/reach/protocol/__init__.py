"""The wire records, keys, errors, limits and expressions that agents, the platform and connectors share. No I/O."""
