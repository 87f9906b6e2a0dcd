"""`doctor` checks facts about a machine, and launches a real all-reduce."""
