"""`--buffer`: buffered asynchronous aggregation (FedBuff) around a strategy's own code."""
