"""`--on HOST`: the same command, run on another host. `agent` and `receiving` run there, and the rest on the laptop."""
