"""`tasktap top`: the models, tables and screens for one host and for the fleet."""
