"""The coordinator process: admits jobs, approvals and plans to the ledger, and fires the ledger's timers."""
