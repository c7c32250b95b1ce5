"""The live Ascend source, which reads each device's task log from the driver."""
