"""The console only reads the run folder. However slow or closed it is, no job notices."""
