"""The built-in task: a trainer, with the models and data sets of conf/."""
