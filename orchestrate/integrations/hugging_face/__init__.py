"""All that we know of the Hugging Face Trainer. Start with `train.py`.

The Trainer's callbacks cannot restore the place in the data, so these modules use its private attributes.
tests/integrations/test_private_names.py fails when one of those moves.
"""
