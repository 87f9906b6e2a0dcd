"""Tells whether a loader's epoch serves a training. Much that is wrong for a training is right for a validation."""

import torch

from orchestrate.checks.rank.check import Training

# A loop may have several backward passes for each batch. With more, the batches are those of an occasional validation.
_MOST_PASSES_PER_BATCH = 4


class Use:
    """How the program has used the batches of one epoch so far."""

    def __init__(self, training: Training) -> None:
        self._training = training
        self._passes_at_start = 0
        self._passes = 0
        self._has_had_no_grad = False
        self.batches = 0
        self.first_step = 0

    def note_request(self, has_batch: bool) -> None:
        """Call this when the program has asked for a batch."""
        if not self.batches:
            self._passes_at_start = self._training.backward_passes
            self.first_step = self._training.steps + 1
        self._passes = self._training.backward_passes - self._passes_at_start
        self._has_had_no_grad |= not torch.is_grad_enabled()
        self.batches += has_batch

    @property
    def is_training(self) -> bool:
        return not self._has_had_no_grad and 0 < self._passes <= _MOST_PASSES_PER_BATCH * self.batches

    @property
    def is_trial_of_loader(self) -> bool:
        """Return, at the end, whether the program has only read its data, as people do to try a loader out."""
        has_trained = self._training.has_optimizer or self._training.backward_passes
        return bool(self.batches) and not (has_trained or self._has_had_no_grad)
