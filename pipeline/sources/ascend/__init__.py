"""Sources for Huawei Ascend devices: the capture files of the vendor's collector, and the driver's live log.

Each layer imports only from those after it: `follow` and `driver`; `capture`; `decode`; `host`; and the
modules of this package, which define the file formats and read series of records.
"""
