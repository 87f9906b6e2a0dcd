"""What `doctor` checks: facts about a machine, and a real all-reduce."""
