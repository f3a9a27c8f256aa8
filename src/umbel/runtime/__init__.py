"""What the simulator and the cluster share: processes, IPC, the Grid and the server runner."""
