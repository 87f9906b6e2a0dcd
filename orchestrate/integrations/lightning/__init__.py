"""All that we know of Lightning. Start with `fit.py`.

Lightning has no public hook at the places between steps, so these modules use its private attributes.
tests/integrations/test_private_names.py fails when one of those moves.
"""
