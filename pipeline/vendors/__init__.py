"""One module or package for each accelerator vendor, behind the protocol in `base`."""
