"""The probes of the endpoint schemes that belong to no accelerator vendor."""
