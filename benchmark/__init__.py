"""The lab: workloads, a load client and a simulator."""
